// The client's copy of one of the server's token buckets.
//
// Amounts are *scaled*: multiplied by the rate's period, so that a millisecond refills a whole
// number of them. A bucket's *deficit* is the scaled amount by which it is short of full.

import type { Limit, Rate } from '../budget/budget.ts'
import type { Counter } from './counter.ts'
import { ExpiryLog } from './log.ts'

/** A deficit, as it stands at one moment. */
interface Deficit {
  scaled: number
  at: number
}

const FULL: Deficit = { scaled: 0, at: 0 }

/**
 * A bucket whose charges reach the server at some unknown moment within the margin.
 *
 * A charge may arrive at once, so it counts from the moment it is sent. It may also arrive at the
 * end of the margin, and a full bucket gains nothing until then, so its refill starts only then.
 * In between, the charge is *pending*.
 */
export class Bucket implements Counter {
  #rate: Rate
  readonly #margin: number
  /** The bucket without the pending charges. */
  #arrived = FULL
  /** The same with only this pacer's charges. A refusal gives back no more than this lacks. */
  #own = FULL
  #pending = new ExpiryLog()
  /** A budget needs a margin to travel back, so it may not count the last two margins' charges. */
  #recent = new ExpiryLog()

  constructor(rate: Rate, margin: number) {
    this.#rate = rate
    this.#margin = margin
  }

  readyAt(now: number, amount: number): number {
    const refilledAt = now + this.timeFor(now, amount)
    const needsAnArrival = this.#pending.total + amount > this.#rate.burst
    return Math.max(refilledAt, needsAnArrival ? this.#pending.firstExpiry : 0)
  }

  timeFor(now: number, amount: number): number {
    const { refill, period, burst } = this.#rate
    const shortfall = this.#advance(now) + (this.#pending.total + amount - burst) * period
    return Math.max(0, shortfall / refill)
  }

  spend(now: number, amount: number): undefined {
    this.#pending.add(amount, now + this.#margin)
    this.#recent.add(amount, now + 2 * this.#margin)
  }

  refund(now: number, amount: number): void {
    const scaled = amount * this.#rate.period
    const arrived = Math.min(this.#advance(now), this.#deficit(this.#own, now), scaled)
    // We do not know whether that charge is still pending. Refunding from what has arrived where
    // possible is the safe choice, because a pending charge that stays is refilled later.
    if (arrived < scaled && this.#pending.removeEarliest(amount)) return
    this.#charge(now, -arrived)
  }

  /** The server's bucket holds exactly `amount` at `until`, which replaces all that we counted. */
  refuse({ now, until, amount }: Parameters<Counter['refuse']>[0]): void {
    const { refill, period, burst } = this.#rate
    const scaled = Math.max(0, burst - amount) * period + (until - now) * refill
    this.#arrived = { scaled, at: now }
    this.#own = FULL
    this.#pending = new ExpiryLog()
    this.#recent = new ExpiryLog()
  }

  /** What was spent stays spent, unless the budget tells what remains. */
  update(now: number, { rule, remaining }: Limit): void {
    if (rule.kind !== 'bucket') return
    const [old, { refill, period, burst }] = [this.#rate, rule.rate]
    let deficit = this.#advance(now)
    const isSame = refill === old.refill && period === old.period && burst === old.burst
    if (isSame && remaining === undefined) return
    if (period !== old.period) deficit = Math.ceil(deficit / old.period) * period
    if (remaining !== undefined) {
      const told = Math.max(0, burst - remaining) * period
      const uncounted = Math.max(0, this.#recent.total - this.#pending.total) * period
      // What remains is rounded down. If our own count explains it, that is the more exact.
      const isExplained = isSame && deficit + (this.#pending.total + 1) * period > told
      deficit = Math.min(isExplained ? deficit : Math.max(deficit, told), told + uncounted)
    }
    // The budget may count pending charges already. Counted twice, they must not make a debt.
    const most = Math.max(0, burst - this.#pending.total) * period
    this.#rate = rule.rate
    this.#own = FULL
    this.#arrived = { scaled: Math.min(deficit, most), at: now }
  }

  isIdle(now: number): boolean {
    return this.readyAt(now, this.#rate.burst) <= now
  }

  #deficit({ scaled, at }: Deficit, now: number): number {
    return Math.max(0, scaled - (now - at) * this.#rate.refill)
  }

  #charge(at: number, scaled: number): void {
    this.#arrived = { scaled: this.#deficit(this.#arrived, at) + scaled, at }
    this.#own = { scaled: this.#deficit(this.#own, at) + scaled, at }
  }

  /** Applies the charges that have arrived by `now`, and returns the deficit that they leave. */
  #advance(now: number): number {
    for (const { expiry, amount } of this.#pending.expire(now)) {
      this.#charge(expiry, amount * this.#rate.period)
    }
    this.#recent.expire(now)
    return this.#deficit(this.#arrived, now)
  }
}
