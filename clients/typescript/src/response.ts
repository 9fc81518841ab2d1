// Reads what a response tells of the server's limits.

import { DAY, MINUTE, SECOND } from './time.ts'

/** The longest wait that a response can impose. A stock PDS's longest window is a day. */
export const MAX_TOLD_WAIT = DAY + MINUTE
/** A reset from here on is Unix time in seconds (September 2001). One below is seconds from now. */
const UNIX_SECONDS = 1e9
/** A reset from here on is Unix time in milliseconds. */
const UNIX_MILLISECONDS = 1e12
/** A reset that is at most this far past its policy's period is so only by rounding. */
const MAX_ROUNDING = 3 * SECOND
const MAX_BACKOFF = MINUTE
/** A response that may be cached is taken to come from a cache if its `Date` is older than this. */
const MAX_FRESH_AGE = 5 * SECOND

/** One limit, as the headers of a response tell it. */
export interface RateLimit {
  name: string | undefined
  limit: number | undefined
  remaining: number
  resetIn: number
  /** The `w` of its policy. */
  period: number | undefined
}

/** A member of a list such as `"day";r=0;t=60, "hour";r=9`. */
interface Item {
  value: string
  parameters: Map<string, string>
}

/** The limits that a response tells, in any spelling, with the one that has the least left first. */
export function rateLimits(headers: Headers): RateLimit[] {
  // A stock PDS rounds its reset down to a second, so the window may end up to one later.
  return allLimits(headers, SECOND).filter(({ resetIn }) => resetIn <= MAX_TOLD_WAIT)
}

/** The name that this project's meter gives the limit of a response. */
export function limitName(headers: Headers): string | undefined {
  return headers.get('ratelimit-name') ?? undefined
}

/** Whether a response comes from a cache. A browser's own cache adds no `Age`, but keeps only reads. */
export function isCached(headers: Headers, isRead: boolean): boolean {
  const isCacheable = isRead && /max-age=0*[1-9]/.test(headers.get('cache-control') ?? '')
  const age = number(headers.get('age'))
  return age === undefined
    ? isCacheable && Date.now() - serverTime(headers) > MAX_FRESH_AGE
    : age > 0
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
  const told = (retryAfter(headers) ?? 0) - (number(headers.get('age'), SECOND) ?? 0)
  if (told <= 0) return backoff(refusals)
  return refusals < 2 ? told : Math.max(told, backoff(refusals - 2))
}

/** The most exact wait that a refusal tells. */
function retryAfter(headers: Headers): number | undefined {
  const untilDate = (date(headers.get('retry-after')) ?? -Infinity) - serverTime(headers)
  return (
    number(headers.get('retry-after-ms')) ??
    number(headers.get('retry-after'), SECOND) ??
    (untilDate >= 0 ? untilDate : undefined) ??
    untilReset(field(headers, 'reset'), headers, 0) ??
    allLimits(headers, 0)[0]?.resetIn
  )
}

function allLimits(headers: Headers, slack: number): RateLimit[] {
  const policies = items(field(headers, 'policy'))
  const members = items(headers.get('ratelimit') ?? '')
  const limits: RateLimit[] = []
  type Texts = Partial<Record<'name' | 'limit' | 'remaining' | 'reset', string | undefined>>
  const add = ({ name, limit, reset, ...texts }: Texts, policy: Item | undefined) => {
    const remaining = number(texts.remaining)
    const period = number(policy?.parameters.get('w'), SECOND)
    let resetIn = untilReset(reset, headers, slack) ?? period
    if (remaining === undefined || resetIn === undefined) return
    if (period && resetIn > period && resetIn <= period + MAX_ROUNDING) resetIn = period
    limits.push({ name, limit: number(limit), remaining, resetIn, period })
  }

  // Up to draft 6 of the IETF, each figure has a header. In draft 7 it is `key=value` in `RateLimit`.
  const figure = (key: string) =>
    items(field(headers, key))[0]?.value ??
    members.find(({ value }) => value.startsWith(`${key}=`))?.value.slice(key.length + 1)
  const limit = figure('limit') ?? policies[0]?.value
  const [remaining, reset] = [figure('remaining'), figure('reset')]
  add({ name: limitName(headers), limit, remaining, reset }, policies[0])

  // From draft 8 on, `RateLimit` lists limits by name. Draft 12 renames `r` and `t`.
  for (const { value: name, parameters } of members) {
    const policy = policies.find(({ value }) => value === name)
    const countsRequests = policy?.parameters.get('qu')?.startsWith('request') ?? true
    const remaining = parameters.get('r') ?? parameters.get('a')
    const reset = parameters.get('t') ?? parameters.get('w')
    if (countsRequests) add({ name, limit: policy?.parameters.get('q'), remaining, reset }, policy)
  }
  return limits.sort((a, b) => a.remaining - b.remaining || b.resetIn - a.resetIn)
}

function items(text = ''): Item[] {
  const unquote = (part = '') => part.trim().replace(/^"(.*)"$/, '$1')
  return (text.match(/(?:"[^"]*"|[^",])+/g) ?? []).map((item) => {
    const [value, ...rest] = item.match(/(?:"[^"]*"|[^";])+/g) ?? []
    const pairs = rest.map((pair) => pair.split('=', 2))
    const parameters = new Map(pairs.map(([key, given]) => [unquote(key), unquote(given)]))
    return { value: unquote(value), parameters }
  })
}

/** The time until a reset. One that is told as a Unix time is lengthened by `slack`. */
function untilReset(text: string | undefined, headers: Headers, slack: number): number | undefined {
  const reset = number(text)
  if (reset === undefined) return undefined
  if (reset < UNIX_SECONDS) return reset * SECOND
  const at = reset < UNIX_MILLISECONDS ? reset * SECOND : reset
  return Math.max(0, at + slack - serverTime(headers))
}

/** Our own clock may be minutes off the server's, so its `Date` is preferred. */
function serverTime(headers: Headers): number {
  return date(headers.get('date')) ?? Date.now()
}

function field(headers: Headers, name: string): string | undefined {
  return headers.get(`ratelimit-${name}`) ?? headers.get(`x-ratelimit-${name}`) ?? undefined
}

function number(text: string | null | undefined, unit = 1): number | undefined {
  return text && /^\s*\d{1,19}(\.\d*)?\s*$/.test(text) ? Number(text) * unit : undefined
}

function date(text: string | null): number | undefined {
  // `Date.parse` finds a date in nearly any text, such as "-1".
  const time = text?.endsWith(' GMT') ? Date.parse(text) : NaN
  return Number.isNaN(time) ? undefined : time
}
