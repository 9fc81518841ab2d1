// Prices a request as the server will.

import type { Budget, Call } from './budget/budget.ts'
import type { Route } from './budget/routes.ts'
import { member, parseJson } from './json.ts'
import type { HeldRequest } from './request.ts'
import { isSignedIn } from './tokens.ts'

/** The keys under which a login names its account. */
const LOGIN_KEYS = ['identifier', 'username', 'email']
const MAX_LOGIN_BYTES = 4096
/** A short segment with a digit among letters is a name, such as `v2beta1` or `ec2`. */
const ID = /^\d+$|^(?=.{8}).*\d/

/** A stock PDS counts all record writes together, in these points. */
const POINTS = new Map([
  ['createRecord', 3],
  ['putRecord', 2],
  ['deleteRecord', 1],
  ['create', 3],
  ['update', 2],
])

/** The call that a request makes. One with no route spends only the limit of its endpoint. */
export function price(budget: Budget, route: Route | undefined, request: HeldRequest): Call {
  const records = route && budget.readsBody(route) ? recordsOf(route, request) : []
  const ops = route?.ops ?? 0
  const collections = new Map<string, number>()
  for (const record of records) {
    const name = member(record, 'collection')
    if (typeof name !== 'string') continue
    collections.set(name.toLowerCase(), (collections.get(name.toLowerCase()) ?? 0) + ops)
  }
  const scopes = route?.pattern?.scopes(request.url.pathname) ?? new Map<string, string>()
  return {
    route,
    ops: ops * Math.max(1, records.length),
    bytes: route?.countsBytes ? (request.size ?? 0) : 0,
    scopes,
    collections,
    endpoint: recordWrites(route?.name, records) ?? {
      name: endpointOf(request, scopes.size > 0),
      points: 1,
    },
  }
}

/** A batch that cannot be counted goes as one op, for the server to say what is wrong with it. */
function recordsOf(route: Route, request: HeldRequest): unknown[] {
  const json = parseJson(request.text ?? '')
  const records = route.batch ? route.batch.reduce(member, json) : [json]
  return Array.isArray(records) ? records : []
}

function recordWrites(route: string | undefined, records: unknown[]): Call['endpoint'] {
  let points = route?.endsWith('Record') ? POINTS.get(route) : undefined
  if (route === 'applyWrites') {
    const kindOf = (type: unknown) => (typeof type === 'string' ? type.split('#').at(-1) : '')
    const pointsOf = (write: unknown) => POINTS.get(kindOf(member(write, '$type')) ?? '') ?? 1
    points = Math.max(
      1,
      records.reduce((sum: number, write) => sum + pointsOf(write), 0),
    )
  }
  return points ? { name: 'record writes', points } : undefined
}

/**
 * A request's method and path without the ids in it, and the account that it logs in. The ids stay if
 * they are scopes, which a meter counts apart.
 */
function endpointOf(request: HeldRequest, hasScopes: boolean): string {
  const segments = request.url.pathname.split('/')
  const isId = (segment: string, index: number) =>
    ID.test(segment) && segments[index - 1] !== 'xrpc' && !hasScopes
  const path = segments.map((segment, index) => (isId(segment, index) ? '*' : segment)).join('/')
  return `${request.method} ${path} ${loginOf(request) ?? ''}`
}

/** Servers count logins for each account, which only the body names. */
function loginOf(request: HeldRequest): string | undefined {
  if (isSignedIn(request.headers) || (request.size ?? 0) > MAX_LOGIN_BYTES) return undefined
  const text = request.text ?? ''
  const fields = parseJson(text) ?? Object.fromEntries(new URLSearchParams(text))
  return LOGIN_KEYS.map((key) => member(fields, key)).find((value) => typeof value === 'string')
}
