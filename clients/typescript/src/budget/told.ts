// A budget's JSON form. Unknown keys are ignored. A known key of the wrong type throws.

import { member } from '../json.ts'

type Reader<T> = (value: unknown) => T

function checked<T>(is: (value: unknown) => value is T): Reader<T> {
  return (value) => {
    if (!is(value)) throw new TypeError('not a budget')
    return value
  }
}

const text = checked((it) => typeof it === 'string')
const flag = checked((it) => typeof it === 'boolean')
const count = checked((it): it is number => Number.isInteger(it) && Number(it) >= 0)
const positive = checked((it): it is number => count(it) > 0)
const unit = checked((it) => it === 'ops' || it === 'bytes' || it === 'calls')
const array = checked((it): it is unknown[] => Array.isArray(it))
const table = checked((it): it is object => typeof it === 'object' && !!it && !Array.isArray(it))
const texts = (value: unknown) => array(value ?? []).map(text)

function optional<T>(read: Reader<T>): Reader<T | undefined> {
  return (value) => (value === undefined || value === null ? undefined : read(value))
}

function byName<T>(read: Reader<T>): Reader<Map<string, T>> {
  return (value) => new Map(Object.entries(table(value ?? {})).map(([key, it]) => [key, read(it)]))
}

function object<T>(readers: { [K in keyof T]: Reader<T[K]> }): Reader<T> {
  return (value) => {
    const entries = Object.entries<Reader<unknown>>(readers)
    return Object.fromEntries(
      entries.map(([key, read]) => [key, read(member(table(value), key))]),
    ) as T
  }
}

const hourly = object({ perHour: positive, burst: positive, remaining: optional(count) })

const route = object({
  method: optional(text),
  path: optional(text),
  pattern: optional(text),
  ops: optional(count),
  maxBytes: optional(count),
  countBytes: optional(flag),
  batch: optional(text),
  maxBatchWrites: optional(positive),
})

const counts = {
  unit: optional(unit),
  scope: optional(text),
  routes: texts,
  everyRoute: optional(flag),
  collections: texts,
  weights: byName(positive),
  remaining: optional(count),
}

const bucket = object({
  ...counts,
  shared: optional(flag),
  perHour: optional(positive),
  perDay: optional(positive),
  burst: positive,
})

const window = object({ ...counts, limit: positive, periodMs: positive })

export const readTold = object({
  ops: optional(hourly),
  bytes: optional(hourly),
  exempt: optional(flag),
  enforced: optional(flag),
  builtinRoutes: optional(flag),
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
  moreRoutes: byName(route),
  buckets: byName(bucket),
  windows: byName(window),
  moreWindows: byName(window),
})

export type Told = ReturnType<typeof readTold>
export type ToldRoute = ReturnType<typeof route>
export type ToldLimit = ReturnType<typeof bucket> | ReturnType<typeof window>
