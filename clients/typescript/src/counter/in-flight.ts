import type { Limit } from '../budget/budget.ts'
import { MINUTE } from '../time.ts'
import type { Counter, Finish } from './counter.ts'

/** How long after its last call a recovery is forgotten. */
const RECOVERY_MEMORY = MINUTE

/** The state since the latest refusal. Calls that were sent before it are not counted. */
interface Recovery {
  /** How many calls must still pass one at a time. */
  serial: number
  allowed: number
  inFlight: number
  lastActive: number
}

/**
 * Counts the calls in flight, and limits them after a refusal that the budget does not explain.
 *
 * Such a refusal says when one call may pass, but not how many. So calls go one at a time until as
 * many have passed as were refused. From then on each call that passes allows one more in flight,
 * as in TCP's slow start.
 */
export class InFlight implements Counter {
  #cap: number
  #count = 0
  #recovery: Recovery | undefined

  constructor(cap: number) {
    this.#cap = cap
  }

  readyAt(now: number): number {
    const { inFlight = 0, allowed = Infinity } = this.#recovery ?? {}
    return this.#count < this.#cap && inFlight < allowed ? now : Infinity
  }

  spend(): Finish {
    const recovery = this.#recovery
    this.#count++
    if (recovery) recovery.inFlight++
    return (now) => {
      this.#count--
      if (!recovery) return
      recovery.inFlight--
      recovery.serial = Math.max(0, recovery.serial - 1)
      if (recovery.serial === 0) recovery.allowed++
      recovery.lastActive = Math.max(recovery.lastActive, now)
    }
  }

  refuse({ until }: Parameters<Counter['refuse']>[0]): void {
    const serial = (this.#recovery?.serial ?? 0) + 1
    const lastActive = Math.max(this.#recovery?.lastActive ?? 0, until)
    this.#recovery = { serial, allowed: 1, inFlight: 0, lastActive }
  }

  update(_now: number, { rule }: Limit): void {
    if (rule.kind === 'inFlight') this.#cap = rule.cap
  }

  isIdle(now: number): boolean {
    return this.#count === 0 && (this.#recovery?.lastActive ?? -Infinity) + RECOVERY_MEMORY <= now
  }
}
