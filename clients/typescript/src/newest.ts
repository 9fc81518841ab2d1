// Keeps only the newest of the requests that share a key.

import type { Account } from './account.ts'
import { Delivery } from './delivery.ts'
import { PaceError } from './error.ts'
import type { HeldRequest } from './request.ts'

/** Carries the key through a client library. It is removed before the request is sent. */
const HEADER = 'didbot-keep-newest'

/**
 * The headers that mark a request as the newest value for `key`.
 *
 * It takes the place of a waiting request with the same key, whose caller then gets a copy of its
 * answer. A key's requests go in order, one at a time.
 *
 * ```ts
 * await agent.com.atproto.repo.putRecord(status, { headers: keepNewest('status') })
 * ```
 */
export function keepNewest(key: string): Record<string, string> {
  return { [HEADER]: encodeURIComponent(key) }
}

/** Removes the mark of `keepNewest` from a request, and returns its key. */
export function takeKey({ headers }: HeldRequest): string | null {
  const key = headers.get(HEADER)
  headers.delete(HEADER)
  return key
}

interface Entry {
  request: HeldRequest
  resolve: (response: Response) => void
  reject: (error: unknown) => void
}

/** The unanswered requests of one key. */
export class Newest {
  readonly #account: Account
  readonly #entries: Entry[] = []
  #delivery: Delivery | undefined

  constructor(account: Account) {
    this.#account = account
  }

  get isIdle(): boolean {
    return !this.#delivery
  }

  send(request: HeldRequest): Promise<Response> {
    return new Promise((resolve, reject) => {
      this.#entries.push({ request, resolve, reject })
      if (this.#delivery) this.#delivery.replace(request)
      else void this.#sendAll()
    })
  }

  async #sendAll(): Promise<void> {
    const entries = this.#entries
    for (let newest; (newest = entries.at(-1));) {
      const delivery = (this.#delivery = new Delivery(this.#account, newest.request))
      const position = () => entries.findLastIndex((entry) => entry.request === delivery.request)
      try {
        const response = await delivery.run()
        const copy = position() > 0 ? await copier(response) : () => response
        const answered = entries.splice(0, position() + 1)
        answered.pop()?.resolve(response)
        for (const { resolve } of answered) resolve(copy())
      } catch (error) {
        // An older value goes instead, unless it could overwrite this one or has waited too long.
        const isLate = error instanceof PaceError && error.code === 'wait-too-long'
        const from = delivery.isSent || isLate ? 0 : position()
        for (const { reject } of entries.splice(from, position() + 1 - from)) reject(error)
      }
    }
    this.#delivery = undefined
  }
}

/** Reads a response once for all its copies. Each `clone` would add a link to a chain of streams. */
async function copier(response: Response): Promise<() => Response> {
  const body = response.body && (await response.clone().arrayBuffer())
  return () => new Response(body, response)
}
