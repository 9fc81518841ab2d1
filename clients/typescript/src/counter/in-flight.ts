import type { Limit } from '../budget/budget.ts'
import { MINUTE } from '../time.ts'
import { ANSWER_TIMEOUT, type Counter } from './counter.ts'

/** How long after its last call a recovery is forgotten. */
const RECOVERY_MEMORY = MINUTE

/** The state since the latest refusal. Calls that were sent before it are not counted. */
interface Recovery {
  /** How many calls must still pass one at a time. */
  serial: number
  allowed: number
  inFlight: number
  lastSentAt: number
  lastActive: number
}

/** Counts the calls in flight as passed, or only so many of them. */
function pass(recovery: Recovery, calls = recovery.inFlight): Recovery {
  recovery.inFlight -= calls
  recovery.serial = Math.max(0, recovery.serial - calls)
  if (recovery.serial === 0) recovery.allowed += calls
  return recovery
}

/**
 * Counts the calls in flight, and limits them after a refusal that the budget does not explain.
 *
 * Such a refusal says when one call may pass, but not how many. So calls go one at a time until as
 * many have passed as were refused. From then on each call that passes allows one more in flight,
 * as in TCP's slow start. A call that is long unanswered counts as passed.
 */
export class InFlight implements Counter {
  #cap: number
  #count = 0
  #recovery: Recovery | undefined

  constructor(cap: number) {
    this.#cap = cap
  }

  readyAt(now: number): number {
    if (this.#count >= this.#cap) return Infinity
    const recovery = this.#recovery
    const isFull = recovery && recovery.inFlight >= recovery.allowed
    return isFull ? recovery.lastSentAt + ANSWER_TIMEOUT : now
  }

  isEstimate(): boolean {
    return true
  }

  spend(sentAt: number): (now: number) => void {
    const last = this.#recovery
    // The overdue calls keep the old object, so their ends are not counted again.
    const recovery = last && last.inFlight >= last.allowed ? pass({ ...last }) : last
    this.#recovery = recovery
    this.#count++
    if (recovery) {
      recovery.inFlight++
      recovery.lastSentAt = sentAt
    }
    return (now) => {
      this.#count--
      if (recovery) pass(recovery, 1).lastActive = Math.max(recovery.lastActive, now)
    }
  }

  refuse({ until }: { until: number }): void {
    const serial = (this.#recovery?.serial ?? 0) + 1
    const lastActive = Math.max(this.#recovery?.lastActive ?? 0, until)
    this.#recovery = { serial, allowed: 1, inFlight: 0, lastSentAt: 0, lastActive }
  }

  update(_now: number, { rule }: Limit): void {
    if (rule.kind === 'inFlight') this.#cap = rule.cap
  }

  isIdle(now: number): boolean {
    return this.#count === 0 && (this.#recovery?.lastActive ?? -Infinity) + RECOVERY_MEMORY <= now
  }
}
