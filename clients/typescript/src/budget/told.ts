// A budget's JSON form. Unknown keys are ignored. A known key of the wrong type throws.

import { member } from '../json.ts'

type Reader<T> = (value: unknown) => T

function checked<T>(is: (value: unknown) => value is T): Reader<T> {
  return (value) => {
    if (!is(value)) throw new TypeError('not a budget')
    return value
  }
}

function oneOf<const T>(...choices: T[]): Reader<T> {
  return checked((value): value is T => choices.includes(value as T))
}

const text = checked((value) => typeof value === 'string')
const flag = checked((value) => typeof value === 'boolean')
const count = checked((value): value is number => Number.isInteger(value) && Number(value) >= 0)
const positive = checked((value): value is number => count(value) > 0)
const array = checked((value): value is unknown[] => Array.isArray(value))
const table = checked(
  (value): value is object => typeof value === 'object' && !!value && !Array.isArray(value),
)
const texts = (value: unknown) => array(value ?? []).map(text)

function optional<T>(read: Reader<T>): Reader<T | undefined> {
  return (value) => (value === undefined || value === null ? undefined : read(value))
}

function byName<T>(read: Reader<T>): Reader<Map<string, T>> {
  return (value) =>
    new Map(Object.entries(table(value ?? {})).map(([key, entry]) => [key, read(entry)]))
}

function object<T>(readers: { [K in keyof T]: Reader<T[K]> }): Reader<T> {
  return (value) => {
    const entries = Object.entries<Reader<unknown>>(readers)
    return Object.fromEntries(
      entries.map(([key, read]) => [key, read(member(table(value), key))]),
    ) as T
  }
}

const hourly = object({ perHour: count, burst: count, remaining: optional(count) })

const route = object({
  method: optional(text),
  path: optional(text),
  payer: optional(oneOf('account', 'address', 'account_or_address', 'nobody')),
  ops: optional(count),
  maxBytes: optional(count),
  countBytes: optional(flag),
  batch: optional(text),
  maxBatchWrites: optional(positive),
})

const named = {
  unit: optional(oneOf('ops', 'bytes', 'calls')),
  scope: optional(text),
  routes: texts,
  counts: optional(oneOf('all', 'successes', 'failures')),
  collections: texts,
  weights: byName(positive),
  remaining: optional(count),
}

const bucket = object({
  ...named,
  shared: optional(flag),
  perHour: optional(count),
  perDay: optional(count),
  burst: count,
})

const window = object({ ...named, limit: count, periodMs: positive })

export const readTold = object({
  ops: optional(hourly),
  bytes: optional(hourly),
  exempt: optional(flag),
  enforced: optional(flag),
  builtinRoutes: optional(flag),
  unlisted: optional(oneOf('charge', 'free')),
  holdMs: optional(count),
  limits: optional(
    object({
      maxBatchWrites: optional(positive),
      maxBodyBytes: optional(positive),
      maxBlobBytes: optional(positive),
    }),
  ),
  calls: optional(
    object({
      perSecond: optional(positive),
      burst: optional(positive),
      inFlight: optional(positive),
      scope: optional(text),
    }),
  ),
  routes: byName(route),
  buckets: byName(bucket),
  windows: byName(window),
})

export type Told = ReturnType<typeof readTold>
export type ToldRoute = ReturnType<typeof route>
export type ToldLimit = ReturnType<typeof bucket> | ReturnType<typeof window>
