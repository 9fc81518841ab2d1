// Decides when each call may be sent. It reads no clock and starts no timer: it is handed `now`.
//
// A call has a list of charges, each against one counter. It may be sent when every counter has
// room and no earlier call waits at it. All its charges are then spent in one step. Otherwise it
// waits at the first counter that blocks it, and holds back only the calls that need that counter.
// The first call at a counter sets a timer, and wakes the next call when it leaves.

import {
  Budget,
  type Call,
  capacity,
  type Charge,
  type Limit,
  timeToRecover,
} from '../budget/budget.ts'
import type { RateLimit } from '../response.ts'
import { SECOND } from '../time.ts'
import { Counters } from './counters.ts'
import { type Caller, Queues } from './queues.ts'

/**
 * A call that needs two counters could starve: while it waits at one, later calls empty the other.
 * Once it has been overtaken this many times in a row, it waits at both.
 */
const MAX_OVERTAKES = 4

const NO_BUDGET = new Budget({})

/** Why a call must wait. It should ask again when it is woken, or at `until`. */
export interface Blocked {
  limit: Limit
  until: number
  /** Whether the server may have room sooner. */
  isEstimate: boolean
}

/** What an answer tells. */
export interface Answer {
  /** As a limit's `counts` means it. A call that the meter refused is neither. */
  outcome: 'successes' | 'failures' | undefined
  /** The limits in its headers, tightest first, or `undefined` if it shows nothing of them. */
  limits: RateLimit[] | undefined
}

/** Ends a call in flight. */
export type Finish = (now: number, answer: Answer) => void

interface Waiter {
  call: Call
  charges: Charge[]
  /** The key of every counter that has blocked it, sorted, and the same as its queue's name. */
  blockers: string[]
  queue: string
  lastBlocker?: string
  overtakes: number
}

function newWaiter(call: Call, charges: Charge[]): Waiter {
  return { call, charges, blockers: [], queue: '', overtakes: 0 }
}

export class Schedule {
  #budget = NO_BUDGET
  readonly #counters: Counters
  #queues = new Queues()
  readonly #waiters = new Map<Caller, Waiter>()

  constructor(margin: number) {
    this.#counters = new Counters(margin)
  }

  get budget(): Budget {
    return this.#budget
  }

  /**
   * Spends the charges of `call` if it may be sent, and else queues it. The call may differ from
   * the one that `caller` last asked for. If it can never fit, this throws and does not queue it.
   */
  ask(caller: Caller, call: Call, now: number): Finish | Blocked {
    const known = this.#dequeue(caller)
    try {
      const waiter =
        known?.call === call ? known : newWaiter(call, this.#budget.checkedCharges(call))
      const blocker = this.#firstBlocker(caller, waiter.charges, now)
      if (!blocker) return this.#spend(caller, waiter.charges, now)

      const { key, limit, amount } = blocker.charge
      this.#enqueue(caller, waiter, key, now)
      const state = this.#counters.get(key, now)
      const mayEndSooner = limit.counts === 'failures' || state?.counter.isEstimate?.(now, amount)
      const isEstimate = !!mayEndSooner && (state?.pause.until ?? 0) <= now
      return { limit, until: blocker.until, isEstimate }
    } finally {
      this.#queues.wake(caller)
    }
  }

  /**
   * Queues a call without spending anything, so that later calls stay behind it until it asks. One
   * that can never fit is woken instead, and gets the error when it asks.
   */
  reserve(caller: Caller, call: Call, now: number): void {
    let charges
    try {
      charges = this.#budget.checkedCharges(call)
    } catch {
      caller.wake()
      return
    }
    const charge = this.#firstBlocker(caller, charges, now)?.charge ?? charges[0]
    if (charge) this.#enqueue(caller, newWaiter(call, charges), charge.key, now)
  }

  /** Removes a call that no longer waits. */
  cancel(caller: Caller): void {
    if (this.#dequeue(caller)) this.#queues.wake()
  }

  /**
   * Pauses the limit of `call` that a refusal named, and returns it. A refusal that names none of
   * them is known to hold only for the call's endpoint, and the meter has not refused the call.
   */
  refused(call: Call, name: string | undefined, until: number, now: number): Limit | undefined {
    const charges = this.#budget.charges(call)
    const named = charges.find(({ limit }) => limit.rule.kind !== 'endpoint' && limit.name === name)
    for (const charge of named ? charges : charges.slice(0, 1)) {
      const { key, limit, amount } = charge
      const state = this.#counters.getOrNew(charge, now)
      // The server counts a refused call against `calls`, and against nothing else.
      if (limit.id !== 'calls') state.counter.refund?.(now, amount)
      if (!named || named === charge) {
        state.counter.refuse({ now, until, amount })
        state.pause = { at: now, until: Math.max(state.pause.until, until), amount }
      }
      this.#queues.markChanged(key)
    }
    this.#queues.wake()
    return named?.limit
  }

  /** Changes the budget. The calls that wait get new charges, and keep their order. */
  update(budget: Budget, now: number): void {
    this.#counters.update(budget, now)
    this.#budget = budget
    this.#queues = new Queues()
    const waiters = [...this.#waiters].sort(([a], [b]) => a.id - b.id)
    this.#waiters.clear()
    for (const [caller, { call }] of waiters) this.reserve(caller, call, now)
    this.#queues.markAllChanged()
    this.#queues.wake()
  }

  /** The least time in which every limit can admit so many of each call, behind those that wait. */
  estimate(work: [Call, number][], now: number): number {
    const totals = new Map<string, Charge>()
    for (const [call, count] of work.filter(([, count]) => count > 0)) {
      for (const charge of this.#budget.checkedCharges(call)) {
        if (charge.limit.counts === 'failures') continue
        const amount = (totals.get(charge.key)?.amount ?? 0) + count * charge.amount
        totals.set(charge.key, { ...charge, amount })
      }
    }
    for (const { charges } of this.#waiters.values()) {
      for (const { key, amount } of charges) {
        const total = totals.get(key)
        if (total) total.amount += amount
      }
    }
    let time = 0
    for (const total of totals.values()) {
      const { counter, pause } = this.#counters.getOrNew(total, now)
      time = Math.max(time, counter.timeFor?.(now, total.amount) ?? 0, pause.until - now)
    }
    return time
  }

  /** Whether nothing that was spent still counts. */
  isIdle(now: number): boolean {
    return this.#counters.isEmpty(now)
  }

  /** The first charge that cannot be spent now, and when to check it again. */
  #firstBlocker(caller: Caller, charges: Charge[], now: number) {
    for (const charge of charges) {
      const first = this.#queues.first(charge.key)
      if (first && first.id < caller.id) return { charge, until: Infinity }
      const state = this.#counters.get(charge.key, now)
      const until = state && Math.max(state.counter.readyAt(now, charge.amount), state.pause.until)
      if (until && until > now) return { charge, until }
    }
    return undefined
  }

  #spend(caller: Caller, charges: Charge[], sentAt: number): Finish {
    const spent = charges.map((charge) => {
      const state = this.#counters.getOrNew(charge, sentAt)
      state.latestCall = Math.max(state.latestCall, caller.id)
      return { charge, counter: state.counter, finish: state.counter.spend(sentAt, charge.amount) }
    })
    return (now, { outcome, limits }) => {
      const { told, tightest, callsLeft } = this.#sortOut(limits, charges, outcome)
      for (const { charge, counter, finish } of spent) {
        const { key, limit, amount } = charge
        const isRefunded = !!outcome && limit.counts !== 'all' && limit.counts !== outcome
        if (isRefunded) counter.refund?.(now, amount, sentAt)
        const left = tightest && { amount: callsLeft * amount, isExact: charge === tightest }
        finish?.(now, { told, left })
        if (isRefunded || finish) this.#queues.markChanged(key)
      }
      this.#queues.wake()
    }
  }

  /**
   * Tells apart the limits in an answer's headers. One with the name of one of the call's limits is
   * the tightest of the budget. Any other is the endpoint's own, such as a PDS's behind the meter.
   */
  #sortOut(limits: RateLimit[] | undefined, charges: Charge[], outcome: Answer['outcome']) {
    const chargeOf = (told: RateLimit) =>
      this.#budget.isOwn ? charges.find(({ limit }) => isTold(limit, told)) : undefined
    const ours = limits?.find(chargeOf)
    const tightest = ours && chargeOf(ours)
    // A limit of bytes is told in calls, and so is its size.
    const scale = tightest && ours.limit ? capacity(tightest.limit) / ours.limit : 1
    const callsLeft = tightest
      ? Math.floor(ours.remaining * Math.min(1, scale / tightest.amount))
      : 0
    // A failure may have been answered before the server's limiter saw the request.
    const none = limits && outcome === 'successes' ? null : undefined
    return { told: limits?.find((limit) => !chargeOf(limit)) ?? none, tightest, callsLeft }
  }

  /** Has a call wait at the counter `key`. */
  #enqueue(caller: Caller, waiter: Waiter, key: string, now: number): void {
    if (waiter.lastBlocker !== key) {
      const isOvertaken = (this.#counters.get(key, now)?.latestCall ?? 0) > caller.id
      waiter.overtakes = isOvertaken ? waiter.overtakes + 1 : 0
      waiter.lastBlocker = key
    }
    if (!waiter.blockers.includes(key)) {
      waiter.blockers = [...waiter.blockers, key].sort()
      waiter.queue = JSON.stringify(waiter.blockers)
    }
    const waitsAt = waiter.overtakes < MAX_OVERTAKES ? [key] : waiter.blockers
    this.#queues.add(caller, waiter.queue, waitsAt)
    this.#waiters.set(caller, waiter)
  }

  #dequeue(caller: Caller): Waiter | undefined {
    const waiter = this.#waiters.get(caller)
    this.#waiters.delete(caller)
    if (waiter) this.#queues.delete(caller, waiter.queue)
    return waiter
  }
}

/** Whether headers tell `limit`. A front may hide its name, and then its figures show it. */
function isTold(limit: Limit, told: RateLimit): boolean {
  if (told.name !== undefined) return told.name === limit.name
  const period = Math.ceil(timeToRecover(limit) / SECOND) * SECOND
  return told.limit === capacity(limit) && told.period === period
}
