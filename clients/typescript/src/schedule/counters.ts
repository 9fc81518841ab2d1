import { type Budget, type Charge, counterKey, type Limit, type Rule } from '../budget/budget.ts'
import { Bucket } from '../counter/bucket.ts'
import type { Counter } from '../counter/counter.ts'
import { Endpoint } from '../counter/endpoint.ts'
import { InFlight } from '../counter/in-flight.ts'
import { SharedBucket } from '../counter/shared.ts'
import { SlidingWindow } from '../counter/window.ts'
import { IdleMap } from '../idle-map.ts'
import { SECOND } from '../time.ts'

export interface CounterState {
  limit: Limit
  readonly counter: Counter
  /** The highest id among the calls that have spent it. */
  latestCall: number
  /** The latest refusal: when it came, the end of its wait, and what its call would have spent. */
  pause: { at: number; until: number; amount: number }
}

const NO_PAUSE = { at: 0, until: 0, amount: 0 }
/** A budget that is told sooner than this after a refusal is not believed over the refusal. */
const MIN_PAUSE = 30 * SECOND

/** Whether a newer budget shows that the refusal which paused a counter no longer holds. */
function isLifted({ pause, limit: old }: CounterState, limit: Limit, now: number): boolean {
  if (pause.until <= now || limit.rule.kind === 'endpoint') return false
  if (limit.remaining === undefined) return JSON.stringify(old.rule) !== JSON.stringify(limit.rule)
  return now >= pause.at + MIN_PAUSE && limit.remaining >= pause.amount
}

function newCounter(rule: Rule, margin: number): Counter {
  switch (rule.kind) {
    case 'bucket':
      return new Bucket(rule.rate, margin)
    case 'shared':
      return new SharedBucket(rule.rate, margin)
    case 'window':
      return new SlidingWindow(rule, margin)
    case 'inFlight':
      return new InFlight(rule.cap)
    case 'endpoint':
      return new Endpoint(rule.hasBudget)
  }
}

/** The counters that are in use. An idle counter equals a new one, so it is dropped. */
export class Counters {
  readonly #states = new IdleMap<CounterState>((state) => this.#isIdle(state))
  readonly #margin: number
  #now = 0

  constructor(margin: number) {
    this.#margin = margin
  }

  get(key: string, now: number): CounterState | undefined {
    this.#now = now
    const state = this.#states.get(key)
    return state && !this.#isIdle(state) ? state : undefined
  }

  getOrNew({ key, limit }: Pick<Charge, 'key' | 'limit'>, now: number): CounterState {
    let state = this.get(key, now)
    if (!state) {
      const counter = newCounter(limit.rule, this.#margin)
      this.#states.set(key, (state = { limit, counter, latestCall: 0, pause: NO_PAUSE }))
    }
    return state
  }

  isEmpty(now: number): boolean {
    this.#now = now
    this.#states.sweep()
    return this.#states.size === 0
  }

  /** Carries what was spent over to a new budget, and applies what that says remains. */
  update(budget: Budget, now: number): void {
    this.#now = now
    this.#states.sweep()
    for (const [key, state] of this.#states) {
      const limit = budget.limits.get(state.limit.id)
      if (!limit || isLifted(state, limit, now)) this.#states.delete(key)
      else state.counter.update?.(now, (state.limit = limit))
    }
    for (const limit of budget.limits.values()) {
      const key = counterKey(limit)
      if (limit.remaining === undefined || this.#states.has(key)) continue
      this.getOrNew({ key, limit }, now).counter.update?.(now, limit)
    }
  }

  #isIdle({ counter, pause }: CounterState): boolean {
    return pause.until <= this.#now && counter.isIdle(this.#now)
  }
}
