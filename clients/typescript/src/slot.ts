import { onAbort } from './abort.ts'
import type { Call } from './budget/budget.ts'
import type { Finish } from './counter/counter.ts'
import { PaceError } from './error.ts'
import type { Settings } from './options.ts'
import type { Caller } from './schedule/queues.ts'
import type { Blocked, Schedule } from './schedule/schedule.ts'
import { MINUTE, within, YEAR } from './time.ts'
import type { TimeSlice } from './time-slice.ts'

/** How often the budget is fetched while a request waits on an estimate. */
const REFRESH_INTERVAL = MINUTE

let lastId = 0

/** Waits for a call's turn. It may be used again after a refusal, and keeps its order and deadline. */
export class PendingSlot implements Caller {
  readonly id = ++lastId
  readonly deadline: number
  readonly #settings: Settings
  readonly #slice: TimeSlice
  #schedule: Schedule | undefined
  #wake: (() => void) | undefined
  #isInterrupted = false
  #refreshAt = Infinity
  /** The end of the last wait that was reported to the app. */
  #reportedUntil = 0

  constructor(settings: Settings, slice: TimeSlice) {
    this.#slice = slice
    this.#settings = settings
    this.deadline = performance.now() + settings.maxWaitMs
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
   * interrupted, or has waited so long on an estimate that the budget is stale.
   */
  async wait(
    schedule: Schedule,
    call: Call,
    signal: AbortSignal | undefined,
  ): Promise<Finish | 'interrupted' | 'stale'> {
    if (schedule !== this.#schedule) this.cancel()
    this.#schedule = schedule
    const stop = onAbort(signal, () => this.wake())
    try {
      for (;;) {
        signal?.throwIfAborted()
        const now = performance.now()
        const woken = new Promise<void>((resolve) => (this.#wake = resolve))
        const decision = schedule.ask(this, call, now)
        if (typeof decision === 'function') return decision
        this.#beginWait(decision, now)

        const isGuess = decision.isEstimate && decision.until < Infinity
        this.#refreshAt = isGuess ? Math.min(this.#refreshAt, now + REFRESH_INTERVAL) : Infinity
        if (now >= this.#refreshAt) {
          this.#refreshAt = Infinity
          return 'stale'
        }
        // Most calls in a long queue then need no timer.
        const deadline = this.#settings.maxWaitMs < YEAR ? this.deadline : Infinity
        const wakeAt = Math.min(decision.until, this.#refreshAt, deadline)
        if (!this.#isInterrupted) await within(wakeAt - now, woken)
        await this.#slice.pause()
        if (this.#isInterrupted) return 'interrupted'
      }
    } finally {
      this.#isInterrupted = false
      stop()
    }
  }

  cancel(): void {
    this.#schedule?.cancel(this)
  }

  /** Applies the app's options to a wait. */
  #beginWait({ limit, until, isEstimate }: Blocked, now: number): void {
    const { maxWaitMs, longWaitMs, onLongWait } = this.#settings
    const waitMs = until < Infinity ? Math.ceil(until - now) : undefined
    const isCertainToMiss = waitMs !== undefined && !isEstimate && until > this.deadline
    if (now >= this.deadline || isCertainToMiss) {
      const message = `the request would have to wait over ${maxWaitMs} ms for the limit "${limit}"`
      throw new PaceError('wait-too-long', limit, message, waitMs)
    }
    // A wait is reported again only if it has grown by another long wait.
    const growth = until - Math.max(this.#reportedUntil, now)
    if (waitMs !== undefined && growth >= Math.max(1, longWaitMs)) {
      this.#reportedUntil = until
      onLongWait?.({ limit, waitMs })
    }
  }
}
