import type { Limit, Rule } from '../budget/budget.ts'
import type { Counter } from './counter.ts'
import { ExpiryLog } from './log.ts'

type Figures = Extract<Rule, { kind: 'window' }>

/** A sliding window log, in which each amount stays as long as the server might count it. */
export class SlidingWindow implements Counter {
  #figures: Figures
  readonly #fullMargin: number
  readonly #log = new ExpiryLog()
  /** The expiry of this pacer's latest charge. */
  #lastExpiry = 0
  /**
   * What the budget says was spent, beyond this pacer's own charges. It does not say when, so this
   * is in the log as if it had been spent when the budget was told.
   */
  #unexplained = { amount: 0, expiry: 0 }
  /** After a refusal, calls are spaced evenly until then. */
  #spacedUntil = 0
  /** When the spacing allows the next call. */
  #nextAt = 0

  constructor(figures: Figures, margin: number) {
    this.#figures = figures
    this.#fullMargin = margin
  }

  /** A server that holds a call which comes a little early needs none. */
  get #margin(): number {
    return this.#figures.hold >= this.#fullMargin ? 0 : this.#fullMargin
  }

  get #span(): number {
    return this.#figures.period + this.#figures.rounding
  }

  readyAt(now: number, amount: number): number {
    return Math.max(now, this.#nextAt, this.#log.atMostFrom(this.#figures.limit - amount))
  }

  isEstimate(now: number, amount: number): boolean {
    const at = this.readyAt(now, amount)
    return this.#unexplained.amount > 0 && at > now && at >= this.#unexplained.expiry
  }

  timeFor(now: number, amount: number): number {
    const periods = Math.floor((amount - 1) / this.#figures.limit)
    return this.readyAt(now, amount - periods * this.#figures.limit) - now + periods * this.#span
  }

  spend(now: number, amount: number): undefined {
    const span = this.#span + this.#margin
    this.#lastExpiry = Math.max(this.#lastExpiry, now + span)
    this.#log.expire(now)
    this.#log.add(amount, this.#lastExpiry)
    if (now < this.#spacedUntil) this.#nextAt = now + (span * amount) / this.#figures.limit
  }

  refund(_now: number, amount: number, sentAt?: number): void {
    const span = this.#span + this.#margin
    this.#log.remove(amount, sentAt === undefined ? this.#lastExpiry : sentAt + span)
  }

  /** The refusal's wait replaces our guess about the unexplained amount. */
  refuse({ until }: { until: number }): void {
    this.#spacedUntil = Math.max(this.#spacedUntil, until + this.#span)
    this.#log.remove(this.#unexplained.amount, this.#unexplained.expiry)
    this.#unexplained.amount = 0
  }

  /**
   * What remains is ignored while calls are spaced. Otherwise the budget that is fetched after a
   * refusal would turn a short wait into a whole period.
   */
  update(now: number, { rule, remaining }: Limit): void {
    if (rule.kind !== 'window') return
    this.#figures = rule
    if (remaining === undefined || now < this.#spacedUntil) return
    const [log, old] = [this.#log, this.#unexplained]
    log.remove(old.amount, old.expiry)
    const before = now < old.expiry ? old.amount : 0

    // The budget counts at most all of our charges. For certain it counts those that are neither
    // about to expire nor from the last two margins.
    const recent = log.liveAt(now + this.#span - this.#margin - 0.001)
    const counted = Math.max(0, log.liveAt(now + this.#margin + rule.rounding) - recent)
    const spent = rule.limit - remaining
    const amount = Math.max(0, spent - log.liveAt(now), Math.min(before, spent - counted))

    this.#unexplained = { amount, expiry: amount > before ? now + this.#span : old.expiry }
    if (amount > 0) log.add(amount, this.#unexplained.expiry)
  }

  isIdle(now: number): boolean {
    return Math.max(this.#log.lastExpiry, this.#spacedUntil, this.#nextAt) <= now
  }
}
