import type { Limit } from '../budget/budget.ts'
import type { RateLimit } from '../response.ts'

/**
 * Ends a call in flight. It takes the limit that the answer's headers told, `null` if the answer
 * shows that there is none, and `undefined` if it shows nothing.
 */
export type Finish = (now: number, told: RateLimit | null | undefined) => void

/** What has been spent of one limit, for one scope value. */
export interface Counter {
  /**
   * The earliest moment at which it may have room for `amount`. If that is not after `now`, it
   * has. `Infinity` means not until a call in flight ends.
   */
  readyAt(now: number, amount: number): number

  /** Whether the server may have room for `amount` sooner than `readyAt` says. */
  isEstimate?(now: number, amount: number): boolean

  /** The least time in which it can admit `amount`, which may be more than its burst or limit. */
  timeFor?(now: number, amount: number): number

  /** Charges a call that is sent `now`. Returns a `Finish` if it must hear of the call's end. */
  spend(now: number, amount: number): Finish | undefined

  /** Undoes the charge of a refused call. */
  refund?(now: number, amount: number, namesALimit: boolean): void

  /**
   * Prepares it to resume gradually at `until`, after a call of `amount` was refused. `isNamed`
   * says that the refusal is known to come from this limit.
   */
  refuse(refusal: { now: number; until: number; amount: number; isNamed: boolean }): void

  /** Takes its limit's new figures, and what the budget says remains. */
  update?(now: number, limit: Limit): void

  /** Whether it may be forgotten. */
  isIdle(now: number): boolean
}
