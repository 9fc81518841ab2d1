import { onAbort } from './abort.ts'
import type { Account } from './account.ts'
import type { Call } from './budget/budget.ts'
import { ANSWER_TIMEOUT } from './counter/counter.ts'
import { PaceError } from './error.ts'
import type { Caller } from './schedule/queues.ts'
import type { Blocked, Finish } from './schedule/schedule.ts'
import { within, YEAR } from './time.ts'

let lastId = 0

/** Waits for a call's turn. It may be used again after a refusal, and keeps its order and deadline. */
export class PendingSlot implements Caller {
  readonly id = ++lastId
  readonly deadline: number
  readonly #account: Account
  #wake: (() => void) | undefined
  #isInterrupted = false
  /** When it first had to wait on an estimate. */
  #estimatedSince = Infinity
  /** The end of the last wait that was reported to the app. */
  #reportedUntil = 0

  constructor(account: Account) {
    this.#account = account
    this.deadline = performance.now() + account.settings.maxWaitMs
  }

  wake(): void {
    this.#wake?.()
  }

  /** Ends the current `wait`, or else the next that has to wait. */
  interrupt(): void {
    this.#isInterrupted = true
    this.wake()
  }

  /**
   * Waits until `call` may be sent, and charges it. It also returns, and stays queued, when it is
   * interrupted, or when the budget that it waits for is old, since a limit may have been lifted.
   */
  async wait(
    call: Call,
    signal: AbortSignal | undefined,
  ): Promise<Finish | 'interrupted' | 'stale'> {
    const { schedule, settings, slice } = this.#account
    const stop = onAbort(signal, () => this.wake())
    try {
      for (;;) {
        signal?.throwIfAborted()
        const now = performance.now()
        const woken = new Promise<void>((resolve) => (this.#wake = resolve))
        const decision = schedule.ask(this, call, now)
        if (typeof decision === 'function') return decision
        const reportAt = this.#beginWait(decision, now)

        const mayBeLifted = decision.until < Infinity && decision.limit.rule.kind !== 'endpoint'
        const refreshAt = mayBeLifted ? this.#account.refreshAt : Infinity
        if (now >= refreshAt) return 'stale'
        // Most calls in a long queue then need no timer.
        const deadline = settings.maxWaitMs < YEAR ? this.deadline : Infinity
        const wakeAt = Math.min(decision.until, refreshAt, reportAt, deadline)
        if (!this.#isInterrupted) await within(wakeAt - now, woken)
        await slice.pause()
        if (this.#isInterrupted) return 'interrupted'
      }
    } finally {
      this.#isInterrupted = false
      stop()
    }
  }

  cancel(): void {
    this.#account.schedule.cancel(this)
  }

  /** Applies the app's options to a wait. If it is too soon to report it, this says when to. */
  #beginWait({ limit: { name: limit }, until, isEstimate }: Blocked, now: number): number {
    const { maxWaitMs, longWaitMs, onLongWait } = this.#account.settings
    const waitMs = until < Infinity ? Math.ceil(until - now) : undefined
    const isCertainToMiss = waitMs !== undefined && !isEstimate && until > this.deadline
    if (now >= this.deadline || isCertainToMiss) {
      const message = `the request would have to wait over ${maxWaitMs} ms for the limit "${limit}"`
      throw new PaceError('wait-too-long', limit, message, waitMs)
    }
    // A wait is reported again only if it has grown by another long wait.
    const growth = until - Math.max(this.#reportedUntil, now)
    if (waitMs === undefined || growth < Math.max(1, longWaitMs)) return Infinity
    if (isEstimate) {
      // The answer to a call in flight may end it.
      this.#estimatedSince = Math.min(this.#estimatedSince, now)
      if (now < this.#estimatedSince + ANSWER_TIMEOUT) return this.#estimatedSince + ANSWER_TIMEOUT
    }
    this.#reportedUntil = until
    onLongWait({ limit, waitMs })
    return Infinity
  }
}
