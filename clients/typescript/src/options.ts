import { HOUR, SECOND, YEAR } from './time.ts'

/** A wait that a request has just begun. */
export interface Wait {
  /** The limit that it waits for, named as in `PaceError`. */
  limit: string
  /** How long it expects to wait for that limit. A newer budget may end the wait sooner. */
  waitMs: number
}

export interface PaceOptions {
  /** Sends each request, and each fetch of a budget. The global `fetch` unless set. */
  fetch?: ((url: string, init: RequestInit) => Promise<Response>) | undefined
  /** Fails a request that would wait longer, with a `PaceError`. A year unless set. */
  maxWaitMs?: number | undefined
  /**
   * Is called when a long wait begins. Requests queued behind that one are not reported. Unless it
   * is set, a warning goes to the console.
   */
  onLongWait?: ((wait: Wait) => void) | undefined
  /** The least wait that `onLongWait` hears of. 10 seconds unless set. */
  longWaitMs?: number | undefined
  /** Where servers tell their budget. `/xrpc/_budget` unless set. */
  budgetPath?: string | undefined
  /**
   * How often one request is sent again before its 429 is returned. 8 unless set. Resends after a
   * shared bucket's refusal are not counted.
   */
  maxResends?: number | undefined
  /** By how much the time to reach the server may vary. 100 ms unless set. */
  marginMs?: number | undefined
  /** Names a request's account. Unless set, that is its token's subject, or else its credentials. */
  account?: ((url: URL, headers: Headers) => string) | undefined
}

/** Warns of a wait once. Within the next hour it warns only of one that is twice as long. */
function warnOfWaits(): (wait: Wait) => void {
  let last = { at: -Infinity, waitMs: 0 }
  return ({ limit, waitMs }) => {
    const at = performance.now()
    if (at < last.at + HOUR && waitMs < 2 * last.waitMs) return
    last = { at, waitMs }
    console.warn(`didbot-pace: waiting ${Math.round(waitMs / SECOND)} s for the limit "${limit}"`)
  }
}

export type Settings = ReturnType<typeof withDefaults>

export function withDefaults(options: PaceOptions) {
  for (const name of ['maxWaitMs', 'longWaitMs', 'maxResends', 'marginMs'] as const) {
    const value: unknown = options[name] ?? 0
    if (typeof value !== 'number' || !(value >= 0)) {
      throw new RangeError(`${name} must be a number from 0 up, not ${String(value)}`)
    }
  }
  const send = options.fetch ?? globalThis.fetch
  return {
    ...options,
    // A browser's fetch throws if it is called as another object's method.
    fetch: (url: string, init: RequestInit) => send(url, init),
    maxWaitMs: Math.min(options.maxWaitMs ?? YEAR, YEAR),
    onLongWait: options.onLongWait ?? warnOfWaits(),
    longWaitMs: options.longWaitMs ?? 10 * SECOND,
    maxResends: options.maxResends ?? 8,
    marginMs: Math.min(options.marginMs ?? 100, YEAR),
  }
}
