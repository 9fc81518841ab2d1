import type { Limit, Rate } from '../budget/budget.ts'
import type { Counter, Ending } from './counter.ts'

/** The share that stands for the bucket's whole refill. */
const WHOLE = 2 ** 16
/** The least share. The server's own waits set the pace below it. */
const MIN_SHARE = WHOLE / 256
/** A call raises the share by one part in this many, so about 90 calls make up for a refusal. */
const GROWTH = 128
/** The most by which the server raises an account's reserve for each token that it takes. */
const RESERVE_PER_TOKEN = 13

/**
 * An estimate of what this account may take from a bucket that all accounts share.
 *
 * The server makes a busy account leave a *reserve* for others, of up to half of the burst. Budgets
 * and answers tell what is left beyond it. In between, each call is taken to raise the reserve by
 * the most that it can.
 *
 * The client cannot see what the others take, so it finds its share of the refill as TCP finds a
 * link's: each refusal halves the rate that it assumes, and each call raises that rate a little.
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
  /** By how many tokens the reserve can still grow. */
  #growth: number
  #inFlight = 0

  constructor(rate: Rate, margin: number) {
    this.#rate = rate
    this.#margin = margin
    this.#level = rate.burst * rate.period
    this.#growth = Math.floor(rate.burst / 2)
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

  spend(sentAt: number, amount: number) {
    this.#level = this.#levelNow(sentAt)
    this.#levelAt = sentAt
    this.#take(amount)
    this.#share = Math.min(WHOLE, this.#share + Math.floor(this.#share / GROWTH))
    this.#recentUntil = sentAt + 2 * this.#margin
    this.#inFlight += amount
    return (now: number, { left }: Ending) => {
      this.#inFlight -= amount
      if (!left || now < this.#levelAt) return
      const before = this.#levelNow(now)
      this.#learn(now, left.amount)
      if (!left.isExact) this.#level = Math.max(this.#level, before)
    }
  }

  refund(now: number, amount: number): void {
    if (this.#levelAt <= now) this.#level += amount * this.#rate.period
  }

  /** Calls that were refused together halve the share once. */
  refuse({ now, until, amount }: Parameters<Counter['refuse']>[0]): void {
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
    this.#rate = rule.rate
    this.#level = level = Math.min(level, burst * period)
    this.#levelAt = Math.max(this.#levelAt, now)
    if (remaining === undefined || now < this.#levelAt) return
    // What remains is rounded down, so a level that rounds to it is the more exact.
    if (Math.floor(level / period) === remaining) return
    this.#learn(now, remaining)
    if (now < this.#recentUntil) this.#level = Math.min(this.#level, level)
  }

  isIdle(now: number): boolean {
    return this.#inFlight === 0 && this.readyAt(now, this.#rate.burst) <= now
  }

  /** Takes what the server says is left. It may not have counted the calls in flight. */
  #learn(now: number, remaining: number): void {
    const { period, burst } = this.#rate
    this.#level = Math.min(remaining, burst) * period
    this.#levelAt = now
    this.#growth = Math.floor(burst / 2)
    this.#take(this.#inFlight)
  }

  /** Only `amount` itself can make a debt, as it does while the server holds our calls. */
  #take(amount: number): void {
    const growth = Math.min(RESERVE_PER_TOKEN * amount, this.#growth)
    const level = this.#level - amount * this.#rate.period
    this.#level = Math.max(Math.min(0, level), level - growth * this.#rate.period)
    this.#growth -= growth
  }

  #levelNow(now: number): number {
    const level = this.#level + Math.max(0, now - this.#levelAt) * this.#refill
    return Math.min(level, this.#rate.burst * this.#rate.period)
  }
}
