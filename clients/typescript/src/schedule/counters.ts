import { type Budget, type Charge, counterKey, type Limit, type Rule } from '../budget/budget.ts'
import { Bucket } from '../counter/bucket.ts'
import type { Counter } from '../counter/counter.ts'
import { HeaderLimit } from '../counter/headers.ts'
import { InFlight } from '../counter/in-flight.ts'
import { SharedBucket } from '../counter/shared.ts'
import { SlidingWindow } from '../counter/window.ts'
import { IdleMap } from '../idle-map.ts'

export interface CounterState {
  limit: Limit
  readonly counter: Counter
  /** The highest id among the calls that have spent it. */
  latestCall: number
  /** The end of the wait that a refusal told. */
  pausedUntil: number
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
    case 'headers':
      return new HeaderLimit(rule.hasBudget)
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
      this.#states.set(key, (state = { limit, counter, latestCall: 0, pausedUntil: 0 }))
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
      if (limit) state.counter.update?.(now, (state.limit = limit))
      else this.#states.delete(key)
    }
    for (const limit of budget.limits.values()) {
      const key = counterKey(limit)
      if (limit.remaining === undefined || this.#states.has(key)) continue
      this.getOrNew({ key, limit }, now).counter.update?.(now, limit)
    }
  }

  #isIdle({ counter, pausedUntil }: CounterState): boolean {
    return pausedUntil <= this.#now && counter.isIdle(this.#now)
  }
}
