import type { Budget, Call } from './budget/budget.ts'
import { toBytes } from './budget/pattern.ts'

/** Some calls that are alike. */
export interface Work {
  /** How many calls. */
  calls: number
  /** The name of their route in the budget. Unless set, `createRecord` or an unlisted write. */
  route?: string | undefined
  /** The writes in each call, if it is a batch. */
  writes?: number | undefined
  /** The length of each call's body. */
  bytes?: number | undefined
  /** The collection of their records. */
  collection?: string | undefined
  /** The parameters of their route's path. */
  scopes?: Record<string, string> | undefined
}

/** The call that `work` repeats, and how often. */
export function toCalls(budget: Budget, work: Work): [Call, number] {
  const { calls, route: name, writes = 1, bytes = 0, collection, scopes } = work
  for (const [key, value] of Object.entries({ calls, writes, bytes })) {
    if (!(Number.isFinite(value) && value >= 0)) {
      throw new RangeError(`${key} must be a number from 0 up, not ${value}`)
    }
  }
  const { routes } = budget
  const route =
    name === undefined ? (routes.get('createRecord') ?? routes.unlisted) : routes.get(name)
  if (!route) throw new RangeError(`the budget has no route "${name ?? 'createRecord'}"`)
  const ops = route.ops * Math.max(1, writes)
  const call = {
    route: route.isMetered ? route : undefined,
    ops,
    bytes: route.countsBytes ? bytes : 0,
    scopes: new Map(Object.entries(scopes ?? {}).map(([scope, value]) => [scope, toBytes(value)])),
    collections: new Map(collection ? [[collection.toLowerCase(), ops]] : []),
  }
  return [call, calls]
}
