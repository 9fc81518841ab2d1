import type { Limit } from '../budget/budget.ts'
import type { RateLimit } from '../response.ts'
import { SECOND } from '../time.ts'

/** How long other calls wait for a call's answer. It may never come. */
export const ANSWER_TIMEOUT = 5 * SECOND

/** What the end of a call tells one of its counters. */
export interface Ending {
  /**
   * The limit outside the budget that the answer told, `null` if the answer shows that there is
   * none, and `undefined` if it shows nothing.
   */
  told: RateLimit | null | undefined
  /** What the answer shows to be left of this counter's limit: exactly that, or at least that. */
  left: { amount: number; isExact: boolean } | undefined
}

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

  /** Charges a call that is sent `now`. Returns a function if it must hear of the call's end. */
  spend(now: number, amount: number): ((now: number, ending: Ending) => void) | undefined

  /** Undoes the charge of a call. Without `sentAt`, that is taken to be the latest call. */
  refund?(now: number, amount: number, sentAt?: number): void

  /** Prepares it to resume gradually at `until`, after it has refused a call of `amount`. */
  refuse(refusal: { now: number; until: number; amount: number }): void

  /** Takes its limit's new figures, and what the budget says remains. */
  update?(now: number, limit: Limit): void

  /** Whether it may be forgotten. */
  isIdle(now: number): boolean
}
