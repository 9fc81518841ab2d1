// Keeps only the newest of the requests that share a key.

import type { Account } from './account.ts'
import { Delivery } from './delivery.ts'
import { PaceError } from './error.ts'
import type { HeldRequest } from './request.ts'
import { MINUTE } from './time.ts'

/** Carries the key through a client library. It is removed before the request is sent. */
const HEADER = 'didbot-keep-newest'
/** How long a client may take to refresh its token. */
const RESEND_TIME = MINUTE

let lastVersion = 0

/**
 * The headers that mark a request as the newest value for `key`. Call it once for each request.
 *
 * It takes the place of a waiting request with the same key, whose caller then gets a copy of its
 * answer. A key's requests go in order, one at a time.
 *
 * ```ts
 * await agent.com.atproto.repo.putRecord(status, { headers: keepNewest('status') })
 * ```
 */
export function keepNewest(key: string): Record<string, string> {
  return { [HEADER]: `${++lastVersion} ${encodeURIComponent(key)}` }
}

/** Removes the mark of `keepNewest` from a request, and returns what it says. */
export function takeMark({ headers }: HeldRequest): { key: string; version: number } | undefined {
  const [version, key = ''] = headers.get(HEADER)?.split(' ') ?? []
  headers.delete(HEADER)
  return version ? { key, version: Number(version) } : undefined
}

interface Entry {
  request: HeldRequest
  version: number
  /** Whether it came after a newer value. Its client will not try a third time. */
  isResent: boolean
  resolve: (response: Response) => void
  reject: (error: unknown) => void
}

/**
 * The unanswered requests of one key.
 *
 * A client whose token has expired refreshes it, and sends its request a second time. That value
 * may be old by then, so values are ordered by their versions and not by their arrival.
 */
export class Newest {
  /** Oldest first. */
  readonly #entries: Entry[] = []
  #delivery: Delivery | undefined
  /** Until when a client may send a rejected request again. */
  #resendsUntil = 0
  /** The newest value that was written in that time. */
  #written: { version: number; copy: () => Response } | undefined

  get isIdle(): boolean {
    return !this.#delivery && !this.#expectsResends
  }

  get #expectsResends(): boolean {
    return performance.now() < this.#resendsUntil
  }

  async send(account: Account, request: HeldRequest, version: number): Promise<Response> {
    if (!this.#expectsResends) this.#written = undefined
    if (this.#written && version < this.#written.version) return this.#written.copy()
    return new Promise((resolve, reject) => {
      const index = this.#entries.findLastIndex((entry) => entry.version <= version) + 1
      const isResent = index < this.#entries.length
      this.#entries.splice(index, 0, { request, version, isResent, resolve, reject })
      if (!this.#delivery) void this.#sendAll(account)
      else if (!isResent) this.#delivery.replace(request)
    })
  }

  async #sendAll(account: Account): Promise<void> {
    const entries = this.#entries
    for (let newest; (newest = entries.at(-1));) {
      const delivery = (this.#delivery = new Delivery(account, newest.request))
      const position = () => entries.findLastIndex((entry) => entry.request === delivery.request)
      try {
        const response = await delivery.run()
        const needsCopies = position() > 0 || this.#expectsResends
        const copy = needsCopies ? await copier(response) : () => response
        this.#answer(entries.splice(0, position() + 1), response, copy)
      } catch (error) {
        // An older value goes instead, unless it could overwrite this one or has waited too long.
        const isLate = error instanceof PaceError && error.code === 'wait-too-long'
        const from = delivery.isSent || isLate ? 0 : position()
        for (const { reject } of entries.splice(from, position() + 1 - from)) reject(error)
      }
    }
    this.#delivery = undefined
  }

  /** Answers the last of `entries`, which was sent, and those that it replaced. */
  #answer(entries: Entry[], response: Response, copy: () => Response): void {
    const sent = entries.pop()
    if (sent && response.ok && this.#expectsResends) this.#written = { version: sent.version, copy }
    const isRejected = response.status === 400 || response.status === 401
    if (isRejected) this.#resendsUntil = performance.now() + RESEND_TIME
    sent?.resolve(response)
    for (const entry of entries.reverse()) {
      if (isRejected && entry.isResent) this.#entries.unshift(entry)
      else entry.resolve(copy())
    }
  }
}

/** Reads a response once for all its copies. Each `clone` would add a link to a chain of streams. */
async function copier(response: Response): Promise<() => Response> {
  const body = response.body && (await response.clone().arrayBuffer())
  return () => new Response(body, response)
}
