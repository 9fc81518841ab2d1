// Prices a request as the server will.

import type { Budget, Call } from './budget/budget.ts'
import type { Route } from './budget/routes.ts'
import { member, parseJson } from './json.ts'
import type { HeldRequest } from './request.ts'

/** A stock PDS counts all record writes together, in these points. */
const POINTS = new Map([
  ['createRecord', 3],
  ['putRecord', 2],
  ['deleteRecord', 1],
  ['create', 3],
  ['update', 2],
])

/** The call that a request makes on its route. */
export function price(budget: Budget, route: Route, request: HeldRequest): Call {
  const records = budget.readsBody(route) ? recordsOf(route, request) : []
  const collections = new Map<string, number>()
  for (const record of records) {
    const name = member(record, 'collection')
    if (typeof name !== 'string') continue
    collections.set(name.toLowerCase(), (collections.get(name.toLowerCase()) ?? 0) + route.ops)
  }
  return {
    route: route.name,
    ops: route.ops * Math.max(1, records.length),
    bytes: route.countsBytes ? (request.size ?? 0) : 0,
    scopes: route.pattern?.scopes(request.url.pathname) ?? new Map<string, string>(),
    collections,
    headers: headerCharge(route, records),
  }
}

/** The call of a request that no route meters. A path's segment with a digit is taken for an id. */
export function priceUnmetered({ method, url }: HeldRequest): Call {
  const segments = url.pathname.split('/').map((segment) => (/\d/.test(segment) ? '*' : segment))
  const headers = { endpoint: `${method} ${segments.join('/')}`, points: 1 }
  return { route: '', ops: 0, bytes: 0, scopes: new Map(), collections: new Map(), headers }
}

/** A batch that cannot be counted goes as one op, for the server to say what is wrong with it. */
function recordsOf(route: Route, request: HeldRequest): unknown[] {
  const json = parseJson(request.text ?? '')
  const records = route.batch ? route.batch.reduce(member, json) : [json]
  return Array.isArray(records) ? records : []
}

function headerCharge({ name }: Route, records: unknown[]): NonNullable<Call['headers']> {
  let points = name.endsWith('Record') ? POINTS.get(name) : undefined
  if (name === 'applyWrites') {
    const kindOf = (type: unknown) => (typeof type === 'string' ? type.split('#').at(-1) : '')
    const pointsOf = (write: unknown) => POINTS.get(kindOf(member(write, '$type')) ?? '') ?? 1
    points = Math.max(
      1,
      records.reduce((sum: number, write) => sum + pointsOf(write), 0),
    )
  }
  return points ? { endpoint: 'record writes', points } : { endpoint: name, points: 1 }
}
