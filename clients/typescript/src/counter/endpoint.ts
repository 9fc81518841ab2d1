import type { RateLimit } from '../response.ts'
import { MINUTE, SECOND } from '../time.ts'
import { ANSWER_TIMEOUT, type Counter, type Ending } from './counter.ts'
import { InFlight } from './in-flight.ts'

/** The points that may be in flight while nothing is known of the limit. */
const POINTS_WHILE_UNKNOWN = 10
/**
 * Resets are told in whole seconds, and a busy server's answers are late. So a reset counts as
 * moved only by more than this, plus a quarter of the time until it.
 */
const RESET_TOLERANCE = 3 * SECOND
/** How long after its last use an endpoint is forgotten. */
const MEMORY = MINUTE

interface Known {
  limit: number
  remaining: number
  at: number
  resetAt: number
  /** The reset that was told when `remaining` began to fall. */
  firstResetAt: number
  /** Whether a request of several points was seen to cost 1. */
  countsRequests: boolean
  /**
   * Whether the reset was seen to move as calls were made. A fixed window's stays put. A token
   * bucket's moves, and the bucket refills steadily until then.
   */
  isBucket: boolean
}

function available({ limit, remaining, at, resetAt, isBucket }: Known, now: number): number {
  if (now >= resetAt) return Math.min(limit, POINTS_WHILE_UNKNOWN)
  return (
    remaining + (isBucket ? Math.floor(((limit - remaining) * (now - at)) / (resetAt - at)) : 0)
  )
}

function availableAt({ limit, remaining, at, resetAt, isBucket }: Known, cost: number): number {
  if (cost <= remaining) return at
  if (!isBucket || cost > limit) return resetAt
  return at + ((resetAt - at) * (cost - remaining)) / (limit - remaining)
}

/** What is known once a call of `points` has been answered. */
function learn(last: Known | undefined, told: RateLimit, now: number, points: number): Known {
  const { resetIn, limit = Math.max(last?.limit ?? 0, told.remaining + 1) } = told
  const [remaining, resetAt] = [Math.min(told.remaining, limit), now + resetIn]
  const same = last?.limit === limit ? last : undefined
  const before = same && now < same.resetAt && remaining < same.remaining ? same : undefined
  const spent = (before?.remaining ?? limit) - remaining
  const firstResetAt = before?.firstResetAt ?? resetAt
  const countsRequests = !!same?.countsRequests || (spent === 1 && points > 1)
  const isBucket = !!same?.isBucket || resetAt > firstResetAt + RESET_TOLERANCE + resetIn / 4
  return { limit, remaining, at: now, resetAt, firstResetAt, countsRequests, isBucket }
}

/**
 * Follows the limit that one endpoint tells in its headers, and resumes gradually after its 429.
 *
 * A server with several limits tells the one with the least left, so the latest answer bounds them
 * all. The headers do not say what a request costs. A request is assumed to cost its *points*, as a
 * stock PDS counts them, until the limit is seen to count requests.
 */
export class Endpoint implements Counter {
  #known: Known | undefined
  /** Until when calls wait for the first answer. It is set when the first is sent. */
  #learnsUntil: number | undefined
  /** The calls in flight that count against what is known, oldest first. */
  readonly #calls = new Set<{ sentAt: number; points: number }>()
  #pointsInFlight = 0
  readonly #recovery = new InFlight(Infinity)
  #lastActive = -Infinity
  /** Counts answers, so that a call can tell whether it was sent after the latest. */
  #version = 0

  constructor(hasBudget: boolean) {
    this.#learnsUntil = hasBudget ? 0 : undefined
  }

  readyAt(now: number, points: number): number {
    return Math.max(this.#roomAt(now, points), this.#recovery.readyAt(now))
  }

  isEstimate(): boolean {
    return this.#calls.size > 0
  }

  spend(sentAt: number, points: number) {
    const [call, version] = [{ sentAt, points }, this.#version]
    const finishRecovery = this.#recovery.spend(sentAt)
    this.#learnsUntil ??= sentAt + ANSWER_TIMEOUT
    this.#calls.add(call)
    this.#pointsInFlight += points
    return (now: number, { told }: Ending) => {
      finishRecovery(now)
      if (this.#calls.delete(call)) this.#pointsInFlight -= points
      this.#lastActive = now
      this.#learnsUntil = 0
      if (told === undefined) return

      // Answers to calls that overlapped may come in any order. The lowest is then the latest.
      const last = this.#known
      const overlapped = last && now < last.resetAt && version !== this.#version
      if (overlapped && !(told && told.remaining < available(last, now))) return
      this.#version++
      this.#known = told ? learn(last, told, now, points) : undefined
    }
  }

  /** Forgets what was told, since a refusal has shown it wrong. */
  refuse(refusal: { until: number }): void {
    this.#recovery.refuse(refusal)
    this.#known = undefined
    this.#version++
  }

  isIdle(now: number): boolean {
    const lastUse = Math.max(this.#known?.resetAt ?? -Infinity, this.#lastActive)
    return this.#recovery.isIdle(now) && lastUse + MEMORY <= now
  }

  #roomAt(now: number, points: number): number {
    const known = this.#known
    if (!known) {
      const fits = this.#pointsInFlight + points <= Math.max(POINTS_WHILE_UNKNOWN, points)
      return fits ? now : (this.#learnsUntil ?? now)
    }
    const overdueAt = now < known.resetAt ? undefined : this.#forgetOverdue(now)
    // Behind a limit that counts requests, one that counts points may have little more left.
    const allPoints = this.#pointsInFlight + points
    const fits =
      this.#calls.size === 0 || allPoints <= Math.max(known.remaining, POINTS_WHILE_UNKNOWN)
    const cost = known.countsRequests && fits ? this.#calls.size + 1 : allPoints
    if (this.#calls.size === 0) return availableAt(known, Math.min(cost, known.limit))
    if (overdueAt === undefined) return availableAt(known, cost)
    return cost <= available(known, now) ? now : overdueAt
  }

  /** Stops counting calls that are long unanswered, and says when the next will be. */
  #forgetOverdue(now: number): number | undefined {
    for (const call of this.#calls) {
      if (now < call.sentAt + ANSWER_TIMEOUT) return call.sentAt + ANSWER_TIMEOUT
      this.#calls.delete(call)
      this.#pointsInFlight -= call.points
    }
    return undefined
  }
}
