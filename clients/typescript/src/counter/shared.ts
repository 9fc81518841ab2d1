import type { Limit, Rate } from '../budget/budget.ts'
import type { Counter } from './counter.ts'

/** The share that stands for the bucket's whole refill. */
const WHOLE = 2 ** 16
/** The least share. The server's own waits set the pace below it. */
const MIN_SHARE = WHOLE / 256
/** A call raises the share by one part in this many, so about 90 calls make up for a refusal. */
const GROWTH = 128

/**
 * An estimate of what this account may take from a bucket that all accounts share.
 *
 * The client cannot see what the others take, so it finds its share as TCP finds a link's: each
 * refusal halves the rate that it assumes, and each call raises that rate a little.
 */
export class SharedBucket implements Counter {
  #rate: Rate
  readonly #margin: number
  #share = WHOLE
  /** What this account may take at `levelAt`, multiplied by the rate's period. */
  #level: number
  /** In the future while a refusal's wait lasts. */
  #levelAt = 0
  /** A budget that is received before this moment may not count our latest call. */
  #recentUntil = 0

  constructor(rate: Rate, margin: number) {
    this.#rate = rate
    this.#margin = margin
    this.#level = rate.burst * rate.period
  }

  get #refill(): number {
    return (this.#rate.refill * this.#share) / WHOLE
  }

  readyAt(now: number, amount: number): number {
    const { period, burst } = this.#rate
    const at = this.#levelAt + Math.max(0, amount * period - this.#level) / this.#refill
    // The refill stops at the burst, so what is beyond it is refilled only from now on.
    return Math.max(at, now + (Math.max(0, amount - burst) * period) / this.#refill)
  }

  isEstimate(): boolean {
    return true
  }

  timeFor(now: number, amount: number): number {
    return this.readyAt(now, amount) - now
  }

  /**
   * The more an account takes, the more the server makes it leave for others: up to one more token
   * for each that it takes. So a call lowers the level by twice its amount, down to zero.
   */
  spend(now: number, amount: number): undefined {
    this.#level = Math.max(0, this.#levelNow(now) - 2 * amount * this.#rate.period)
    this.#levelAt = now
    this.#share = Math.min(WHOLE, this.#share + Math.floor(this.#share / GROWTH))
    this.#recentUntil = now + 2 * this.#margin
  }

  /** Calls that were refused together halve the share once. */
  refuse({ now, until, amount, isNamed }: Parameters<Counter['refuse']>[0]): void {
    if (!isNamed) return
    if (this.#levelAt <= now) this.#share = Math.max(MIN_SHARE, Math.floor(this.#share / 2))
    this.#level = amount * this.#rate.period
    this.#levelAt = Math.max(this.#levelAt, until)
  }

  /** Takes what remains, unless a refusal has told it more exactly. */
  update(now: number, { rule, remaining }: Limit): void {
    if (rule.kind !== 'shared') return
    const { period, burst } = rule.rate
    let level = this.#levelNow(now)
    if (period !== this.#rate.period) level = Math.floor(level / this.#rate.period) * period
    if (remaining !== undefined && this.#levelAt <= now) {
      level = Math.min(remaining * period, now < this.#recentUntil ? level : Infinity)
    }
    this.#rate = rule.rate
    this.#level = Math.min(level, burst * period)
    this.#levelAt = Math.max(this.#levelAt, now)
  }

  isIdle(now: number): boolean {
    return this.readyAt(now, this.#rate.burst) <= now
  }

  #levelNow(now: number): number {
    const level = this.#level + Math.max(0, now - this.#levelAt) * this.#refill
    return Math.min(level, this.#rate.burst * this.#rate.period)
  }
}
