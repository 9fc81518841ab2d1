// Finds a request's route, as the meter does.

import { folded, Pattern } from './pattern.ts'
import type { Told, ToldRoute } from './told.ts'

const BUILT_IN = ['createRecord', 'putRecord', 'deleteRecord', 'uploadBlob', 'applyWrites']
const WRITES = ['POST', 'PUT', 'PATCH', 'DELETE']
const RECORD_METHOD = /\.(createRecord|putRecord|deleteRecord|applyWrites)\/?$/i

export interface Route {
  /** Is empty for a write that matches no route. */
  name: string
  method: string
  /** Whether the account pays for it. */
  isMetered: boolean
  pattern: Pattern | undefined
  /** What a call costs, or each element if it is a batch. */
  ops: number
  countsBytes: boolean
  maxBytes: number
  /** The steps of the JSON pointer to its batch. */
  batch: string[] | undefined
  maxOps: number
  /** Whether it is one of the four methods that write records, in any namespace. */
  writesRecords: boolean
}

function toRoute(name: string, told: Partial<ToldRoute>, limits: Told['limits']): Route {
  const { path, payer } = told
  const ops = told.ops ?? 1
  const unescape = (step: string) => step.replaceAll('~1', '/').replaceAll('~0', '~')
  const batch = told.batch?.split('/').slice(1).map(unescape)
  const maxWrites = batch && (told.maxBatchWrites ?? limits?.maxBatchWrites)
  return {
    name,
    method: told.method?.toUpperCase() ?? 'POST',
    isMetered: payer !== 'nobody' && payer !== 'address',
    pattern: path === undefined ? undefined : new Pattern(path),
    ops,
    countsBytes: told.countBytes ?? true,
    maxBytes: told.maxBytes ?? limits?.maxBodyBytes ?? Infinity,
    batch,
    maxOps: maxWrites === undefined ? Infinity : ops * maxWrites,
    writesRecords: RECORD_METHOD.test(path ?? ''),
  }
}

export class Routes {
  /** What a write that matches no route is charged as, unless it is free. */
  readonly unlisted: Route | undefined
  readonly #byName = new Map<string, Route>()
  /** By the last segment of their paths, in lower case. */
  readonly #builtIn = new Map<string, Route>()
  /** In the order in which they are tried. */
  readonly #declared: (Route & { pattern: Pattern })[]

  constructor({ builtinRoutes, limits, routes, unlisted }: Told) {
    this.unlisted = unlisted === 'free' ? undefined : toRoute('', {}, limits)
    for (const name of builtinRoutes === false ? [] : BUILT_IN) {
      const maxBytes = name === 'uploadBlob' ? limits?.maxBlobBytes : undefined
      const batch = name === 'applyWrites' ? '/writes' : undefined
      const path = `/xrpc/com.atproto.repo.${name}`
      const route = toRoute(name, { path, maxBytes, batch }, limits)
      this.#byName.set(name, route)
      this.#builtIn.set(`com.atproto.repo.${name.toLowerCase()}`, route)
    }
    const declared = [...routes].map(([name, told]) => toRoute(name, told, limits))
    for (const route of declared) this.#byName.set(route.name, route)
    const breadth = (route: Route) => ['GET', 'ANY'].indexOf(route.method)
    this.#declared = declared
      .filter((route): route is Route & { pattern: Pattern } => route.pattern !== undefined)
      .sort((a, b) => a.pattern.compare(b.pattern) || breadth(a) - breadth(b))
  }

  get(name: string): Route | undefined {
    return this.#byName.get(name)
  }

  /** The route on which an account pays for a request, if it does. */
  find(method: string, path: string): Route | undefined {
    const segments = folded(path)
    const isXrpcMethod = segments.at(-2) === 'xrpc' && /\..*\./s.test(segments.at(-1) ?? '')
    const isFreeXrpc = isXrpcMethod && this.#builtIn.size > 0
    const unlisted = WRITES.includes(method) && !isFreeXrpc ? this.unlisted : undefined
    const route = this.#listed(method, path, segments) ?? unlisted
    return route?.isMetered ? route : undefined
  }

  #listed(method: string, path: string, segments: string[]): Route | undefined {
    const isXrpc = segments.at(-2) === 'xrpc'
    const builtIn = method === 'POST' ? this.#builtIn.get(segments.at(-1) ?? '') : undefined

    // Servers answer HEAD by running the GET handler.
    const methods = [method, 'ANY', method === 'HEAD' ? 'GET' : method]
    const routes = this.#declared.filter((route) => methods.includes(route.method))
    // To axum, another spelling of one route's literal is another route's parameter. To an XRPC
    // server, another spelling of a method's name is still that method.
    const spelled = path.split('/')
    const exact = routes.find((route) => route.pattern.matchesExactly(spelled))
    const lenient = routes.find((route) => route.pattern.matchesLeniently(segments))
    const declared = isXrpc && lenient?.pattern.isXrpc ? lenient : (exact ?? lenient)

    // No pattern hides the built-in five where they are served.
    const isServed = isXrpc && (declared?.pattern.isXrpc === true || segments.length === 3)
    return isServed ? (builtIn ?? declared) : (declared ?? builtIn)
  }
}
