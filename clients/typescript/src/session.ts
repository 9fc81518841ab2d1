import type { Work } from './estimate.ts'
import type { PaceOptions } from './options.ts'
import { pacedFetch } from './paced-fetch.ts'

/** Stands for the session's server, which only the session knows. Nothing is sent to it. */
const ORIGIN = 'https://session.invalid'

/** What AT Protocol clients send their requests through: a password session or an OAuth session. */
export interface Session<Did> {
  readonly did: Did
  fetchHandler(path: `/${string}`, init: RequestInit): Promise<Response>
}

export interface PacedSession<Did> extends Session<Did> {
  fetchHandler(path: string, init: RequestInit): Promise<Response>

  /** The least time in milliseconds that some work will take, as a paced fetch estimates it. */
  estimate(work: Work[]): Promise<number | undefined>
}

/**
 * Paces a session. Each request is signed after its wait, so no wait outlasts a token or a proof.
 *
 * ```ts
 * const client = new Client(pacedSession(session))
 * ```
 */
export function pacedSession<Did>(
  session: Session<Did>,
  options: Omit<PaceOptions, 'fetch' | 'account'> = {},
): PacedSession<Did> {
  const paced = pacedFetch({
    ...options,
    fetch(href, init) {
      const { pathname, search } = new URL(href)
      return session.fetchHandler(`/${pathname.slice(1)}${search}`, init)
    },
  })
  return {
    get did() {
      return session.did
    },
    fetchHandler: (path, init) => paced(new URL(path, ORIGIN), init),
    estimate: (work) => paced.estimate(ORIGIN, work),
  }
}
