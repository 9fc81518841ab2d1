// What a server's budget says, laid out to resolve a call into its charges.

import { PaceError } from '../error.ts'
import { DAY, HOUR, SECOND } from '../time.ts'
import { type Route, Routes } from './routes.ts'
import { readTold, type Told, type ToldLimit } from './told.ts'

/** A bucket of `burst` tokens, which gains `refill` in each `period`. */
export interface Rate {
  refill: number
  period: number
  burst: number
}

/** How a limit is counted, with its figures. */
export type Rule =
  | { kind: 'bucket'; rate: Rate }
  | { kind: 'shared'; rate: Rate }
  /** The server may round a call's time up by `rounding`, and holds a call that is `hold` early. */
  | { kind: 'window'; limit: number; period: number; rounding: number; hold: number }
  | { kind: 'inFlight'; cap: number }
  | { kind: 'endpoint'; hasBudget: boolean }

export interface Limit {
  /** Is the same in a later budget if what was spent still counts there. */
  id: string
  /** The name that its refusals and errors carry. */
  name: string
  rule: Rule
  /** The answers after which a call's charge stays. */
  counts: 'all' | 'successes' | 'failures'
  remaining?: number | undefined
}

interface NamedLimit extends Limit {
  unit: 'ops' | 'bytes' | 'calls'
  told: ToldLimit
}

/** A request, as the limits see it. */
export interface Call {
  /** Is missing if the account does not pay for it. */
  route: Route | undefined
  ops: number
  bytes: number
  scopes: Map<string, string>
  /** The collection of each of its records, in lower case, with the ops in it. */
  collections: Map<string, number>
  /** What it spends of a limit that is told only in response headers. */
  endpoint?: { name: string; points: number } | undefined
}

/** What a call spends of one counter: a limit, for one scope value or for the whole account. */
export interface Charge {
  key: string
  limit: Limit
  amount: number
}

export function counterKey(limit: Limit, scope?: string): string {
  return scope === undefined ? limit.id : `${limit.id}/${scope}`
}

/** A bucket's burst or a window's limit. A call that is larger can never pass. */
export function capacity({ rule }: Limit): number {
  if (rule.kind === 'window') return rule.limit
  return 'rate' in rule ? rule.rate.burst : Infinity
}

/** The time that it takes to come back in full. */
export function timeToRecover({ rule }: Limit): number {
  if (rule.kind === 'window') return rule.period
  return 'rate' in rule ? (rule.rate.burst * rule.rate.period) / rule.rate.refill : Infinity
}

function builtIn(name: string, rule: Rule, remaining?: number): Limit {
  return { id: name, name, rule, counts: 'all', remaining }
}

/** A closed bucket needs no refill. */
function toRate(refill: number | undefined, period: number, burst: number): Rate {
  if (!refill && burst > 0) throw new TypeError('a bucket with no rate')
  return { refill: Math.max(1, refill ?? 0), period, burst }
}

function hourly(name: string, told: Told['ops']): Limit | undefined {
  if (!told) return undefined
  const rate = toRate(told.perHour, HOUR, told.burst)
  return builtIn(name, { kind: 'bucket', rate }, told.remaining)
}

function named([name, told]: [string, ToldLimit], hold: number): NamedLimit {
  const unit = told.unit ?? ('burst' in told || told.collections.length > 0 ? 'ops' : 'calls')
  let rule: Rule
  if ('burst' in told) {
    const rate = toRate(told.perDay ?? told.perHour, told.perDay ? DAY : HOUR, told.burst)
    rule = { kind: told.shared ? 'shared' : 'bucket', rate }
  } else {
    const rounding = unit === 'calls' ? 0 : told.periodMs / 100
    rule = { kind: 'window', limit: told.limit, period: told.periodMs, rounding, hold }
  }
  const id = JSON.stringify([name, rule.kind, unit, told.scope])
  const counts = told.counts ?? (rule.kind === 'shared' ? 'successes' : 'all')
  return { id, name, rule, counts, remaining: told.remaining, unit, told }
}

/** Is lower for a limit that fewer calls spend. */
function breadth({ told, rule }: NamedLimit): number {
  const ofEveryCollection = Number(told.collections.length === 0)
  return 4 * ofEveryCollection + 2 * Number(!told.scope) + Number(rule.kind === 'shared')
}

function amountOf({ unit, told }: NamedLimit, route: Route, call: Call): number {
  if (told.routes.length > 0 && !told.routes.includes(route.name)) return 0
  if (unit === 'calls') return told.weights.get(route.name) ?? 1
  if (unit === 'bytes') return call.bytes
  if (told.collections.length === 0) return call.ops
  const patterns = told.collections.map((pattern) => pattern.toLowerCase())
  let ops = 0
  for (const [name, count] of call.collections) {
    const matches = (pattern: string) =>
      pattern.endsWith('*') ? name.startsWith(pattern.slice(0, -1)) : name === pattern
    if (patterns.some(matches)) ops += count
  }
  return ops
}

export class Budget {
  readonly told: Told
  readonly routes: Routes
  /** The limits that bind this account, by their ids. */
  readonly limits = new Map<string, Limit>()
  readonly isEnforced: boolean
  /** Whether it tells of a meter at all. */
  readonly isMetered: boolean
  /** Whether it is what a meter tells a caller that it does not know. */
  readonly isDefault: boolean
  readonly #named: NamedLimit[]

  /** Throws if `json` is no budget. `{}` is that of a server which tells none. */
  constructor(json: unknown) {
    const told = (this.told = readTold(json))
    this.routes = new Routes(told)
    this.isEnforced = told.enforced ?? true
    const binds = this.isEnforced && !told.exempt

    const all = [...told.buckets, ...told.windows].map((entry) => named(entry, told.holdMs ?? 0))
    this.#named = all
      .filter(({ rule }) => (rule.kind === 'shared' ? this.isEnforced : binds))
      .sort((a, b) => breadth(a) - breadth(b))
    const own = [hourly('ops', told.ops), hourly('bytes', told.bytes)].filter((limit) => !!limit)
    this.isDefault = !!told.ops && told.ops.remaining === undefined
    this.isMetered =
      own.length + all.length + told.routes.size > 0 ||
      [told.exempt, told.limits, told.calls].some(Boolean)

    const { perSecond, burst, inFlight = Infinity } = (binds ? told.calls : undefined) ?? {}
    if (perSecond) {
      const rate = { refill: perSecond, period: SECOND, burst: burst ?? perSecond }
      own.push(builtIn('calls', { kind: 'bucket', rate }))
    }
    for (const limit of [
      builtIn('RateLimit', { kind: 'endpoint', hasBudget: this.isOwn }),
      builtIn('in_flight', { kind: 'inFlight', cap: inFlight }),
      ...this.#named,
      ...(binds ? own : []),
    ]) {
      this.limits.set(limit.id, limit)
    }
  }

  /** Whether it is the budget of the account that asked. */
  get isOwn(): boolean {
    return this.isMetered && !this.isDefault
  }

  /** The route on which the account pays for a request. With no account, an unlisted write is free. */
  route(method: string, path: string): Route | undefined {
    const route = this.routes.find(method, path)
    return route === this.routes.unlisted && !this.isOwn ? undefined : route
  }

  /** Whether a route's price depends on what its body holds. */
  readsBody(route: Route): boolean {
    const countsRecords = ({ told }: NamedLimit) =>
      told.collections.length > 0 && (route.writesRecords || told.routes.includes(route.name))
    return !!route.batch || (route.name !== 'uploadBlob' && this.#named.some(countsRecords))
  }

  /**
   * The charges of a call, in the order in which the schedule checks them.
   *
   * A call holds back later calls at the first counter that has no room for it. The limits that
   * few calls spend therefore come first: the endpoint's is the first, and ops and bytes the last.
   */
  charges(call: Call): Charge[] {
    const charges: Charge[] = []
    const add = (id: string, amount: number, scope?: string) => {
      const limit = this.limits.get(id)
      if (limit && amount > 0) charges.push({ key: counterKey(limit, scope), limit, amount })
    }
    const valueOf = (scope?: string) => (scope === undefined ? undefined : call.scopes.get(scope))

    add('RateLimit', call.endpoint?.points ?? 0, call.endpoint?.name)
    const { route } = call
    if (!route) return charges
    for (const limit of this.#named) {
      const value = valueOf(limit.told.scope)
      if (!limit.told.scope || value !== undefined)
        add(limit.id, amountOf(limit, route, call), value)
    }
    add('calls', 1, valueOf(this.told.calls?.scope))
    add('in_flight', 1, valueOf(this.told.calls?.scope))
    add('ops', call.ops)
    add('bytes', call.bytes)
    return charges
  }

  /** The same as `charges`, but throws if no wait can make the call fit. */
  checkedCharges(call: Call): Charge[] {
    const check = (limit: string, amount: number, most: number) => {
      if (amount <= most || !this.isEnforced) return
      if (most === 0) throw new PaceError('closed', limit, `the limit "${limit}" is closed`)
      const message = `the request costs ${amount} of the limit "${limit}", which admits at most ${most}`
      throw new PaceError('too-large', limit, message)
    }
    check('ops', call.ops, call.route?.maxOps ?? Infinity)
    check('bytes', call.bytes, call.route?.maxBytes ?? Infinity)
    const charges = this.charges(call)
    for (const { limit, amount } of charges) check(limit.name, amount, capacity(limit))
    return charges
  }
}
