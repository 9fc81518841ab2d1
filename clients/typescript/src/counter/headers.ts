import type { RateLimit } from '../response.ts'
import { MINUTE, SECOND } from '../time.ts'
import type { Counter, Finish } from './counter.ts'

/** The points that may be in flight while nothing is known of the limit. */
const POINTS_WHILE_UNKNOWN = 10
/** How long to wait for a first answer. An endpoint that is slower is not held back. */
const FIRST_ANSWER_TIMEOUT = 5 * SECOND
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

function availableAt(known: Known, points: number): number {
  const { limit, remaining, at, resetAt } = known
  const shortfall = Math.min(known.countsRequests ? 1 : points, limit) - remaining
  if (shortfall <= 0) return at
  return known.isBucket ? at + ((resetAt - at) * shortfall) / (limit - remaining) : resetAt
}

/** What is known once a call of `points` has been answered. */
function learn(last: Known | undefined, told: RateLimit, now: number, points: number): Known {
  const { limit, resetIn } = told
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
 * Follows the limit that one endpoint tells in its `RateLimit-*` headers.
 *
 * A server with several limits tells the one with the least left, so the latest answer bounds them
 * all. The headers do not say what a request costs. A request is assumed to cost its *points*, as a
 * stock PDS counts them, until the limit is seen to count requests.
 */
export class HeaderLimit implements Counter {
  #known: Known | undefined
  /** Whether the latest answer told no limit, or the server has a budget and has not answered. */
  #isUnlimited: boolean
  #pointsInFlight = 0
  /** When a call last started with nothing else in flight. */
  #busySince = 0
  #lastActive = -Infinity
  /** Counts answers, so that a call can tell whether it was sent after the latest. */
  #version = 0

  constructor(hasBudget: boolean) {
    this.#isUnlimited = hasBudget
  }

  readyAt(now: number, points: number): number {
    const [known, wanted] = [this.#known, this.#pointsInFlight + points]
    if (known && this.#pointsInFlight === 0) return availableAt(known, points)
    if (known) return wanted <= available(known, now) ? now : Infinity
    const hasRoom = this.#isUnlimited || wanted <= Math.max(POINTS_WHILE_UNKNOWN, points)
    return hasRoom ? now : this.#busySince + FIRST_ANSWER_TIMEOUT
  }

  isEstimate(): boolean {
    return !this.#known
  }

  spend(sentAt: number, points: number): Finish {
    const version = this.#version
    if (this.#pointsInFlight === 0) this.#busySince = sentAt
    this.#pointsInFlight += points
    return (now, told) => {
      this.#pointsInFlight -= points
      this.#lastActive = now
      if (told === undefined) return

      // Answers to calls that overlapped may come in any order. The lowest is then the latest.
      const last = this.#known
      const overlapped = last && now < last.resetAt && version !== this.#version
      if (overlapped && !(told && told.remaining < available(last, now))) return
      this.#version++
      this.#isUnlimited = !told
      this.#known = told ? learn(last, told, now, points) : undefined
    }
  }

  /** Forgets what was told, since a refusal has shown it wrong. */
  refuse(): void {
    this.#known = undefined
    this.#version++
  }

  isIdle(now: number): boolean {
    const lastUse = Math.max(this.#known?.resetAt ?? -Infinity, this.#lastActive)
    return this.#pointsInFlight === 0 && lastUse + MEMORY <= now
  }
}
