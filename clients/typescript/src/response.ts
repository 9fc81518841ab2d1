// Reads what a response tells of the server's limits.

import { MINUTE, SECOND } from './time.ts'

/** A reset from here on is Unix time in seconds (September 2001). One below is seconds from now. */
const UNIX_SECONDS = 1e9
/** A reset from here on is Unix time in milliseconds. */
const UNIX_MILLISECONDS = 1e12
const MAX_BACKOFF = MINUTE

/** What the headers of one answer tell. */
export interface RateLimit {
  limit: number
  remaining: number
  resetIn: number
}

/** The limit that the `RateLimit-*` or `X-RateLimit-*` headers tell. */
export function rateLimit(headers: Headers): RateLimit | undefined {
  const policy = field(headers, 'policy')?.split(',')[0]
  const leading = (text?: string | null) => number(text?.split(/[,;]/)[0])
  const limit = leading(field(headers, 'limit') ?? policy)
  const remaining = leading(field(headers, 'remaining'))
  // A stock PDS rounds its reset down to a second, so the window may end up to one later.
  const resetIn = untilReset(headers, SECOND) ?? number(policy?.match(/;\s*w=([^;]*)/)?.[1], SECOND)
  if (limit === undefined || remaining === undefined || resetIn === undefined) return undefined
  return { limit, remaining, resetIn }
}

/**
 * How long to wait after a 429, given how often the request was refused before.
 *
 * The wait that is told is believed twice. If none is told, or it has not helped, the request backs
 * off exponentially from one second, with jitter to keep processes apart.
 */
export function waitAfter(headers: Headers, refusals: number): number {
  const backoff = (doublings: number) =>
    Math.min(2 ** doublings * SECOND, MAX_BACKOFF) * (1 + Math.random() / 2)
  const told = retryAfter(headers)
  if (!told) return backoff(refusals)
  return refusals < 2 ? told : Math.max(told, backoff(refusals - 2))
}

/** The most exact wait that a refusal tells. */
function retryAfter(headers: Headers): number | undefined {
  const untilDate = (date(headers.get('retry-after')) ?? -Infinity) - serverTime(headers)
  return (
    number(headers.get('retry-after-ms')) ??
    number(headers.get('retry-after'), SECOND) ??
    (untilDate >= 0 ? untilDate : untilReset(headers, 0))
  )
}

/** The time until the reset. One that is told as a Unix time is lengthened by `slack`. */
function untilReset(headers: Headers, slack: number): number | undefined {
  const reset = number(field(headers, 'reset'))
  if (reset === undefined) return undefined
  if (reset < UNIX_SECONDS) return reset * SECOND
  const at = reset < UNIX_MILLISECONDS ? reset * SECOND : reset
  return Math.max(0, at + slack - serverTime(headers))
}

/** Our own clock may be minutes off the server's, so its `Date` is preferred. */
function serverTime(headers: Headers): number {
  return date(headers.get('date')) ?? Date.now()
}

function field(headers: Headers, name: string): string | null {
  return headers.get(`ratelimit-${name}`) ?? headers.get(`x-ratelimit-${name}`)
}

function number(text: string | null | undefined, unit = 1): number | undefined {
  return text && /^\s*\d{1,19}(\.\d*)?\s*$/.test(text) ? Number(text) * unit : undefined
}

function date(text: string | null): number | undefined {
  // `Date.parse` finds a date in nearly any text, such as "-1".
  const time = text?.endsWith(' GMT') ? Date.parse(text) : NaN
  return Number.isNaN(time) ? undefined : time
}
