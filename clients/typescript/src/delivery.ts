import type { Account } from './account.ts'
import type { Call } from './budget/budget.ts'
import { PaceError } from './error.ts'
import { price } from './price.ts'
import type { HeldRequest } from './request.ts'
import { isCached, limitName, MAX_TOLD_WAIT, rateLimits, waitAfter } from './response.ts'
import type { Answer } from './schedule/schedule.ts'
import { PendingSlot } from './slot.ts'
import { discard } from './stream.ts'
import { SECOND, within } from './time.ts'

/** How long later requests wait for the body of an earlier one, to keep their order. */
const BODY_TIMEOUT = SECOND

/** Takes one request to its answer: prices it, waits for its slot, and sends it again after a 429. */
export class Delivery {
  /** The request that is being delivered. */
  request: HeldRequest
  /** Whether `request` was sent and not refused, so that it may have landed. */
  isSent = false
  #newest: HeldRequest
  readonly #account: Account
  readonly #slot: PendingSlot
  readonly #startedAt = performance.now()
  #refusals = 0
  #resends = 0
  #hasDoubtedBudget = false

  constructor(account: Account, request: HeldRequest) {
    this.request = this.#newest = request
    this.#account = account
    this.#slot = new PendingSlot(account)
  }

  /** Has `request` go in place of the one that waits. */
  replace(request: HeldRequest): void {
    this.#newest = request
    this.#slot.interrupt()
  }

  async run(): Promise<Response> {
    try {
      for (;;) {
        const { attempt } = await this.#account.inTurn(this.#newest, () => this.#enter())
        const response = await attempt
        if (response) return response
      }
    } finally {
      this.#slot.cancel()
    }
  }

  /**
   * Prices the request and queues it, unless its body takes long to read. The attempt gives
   * `undefined` if the request must be priced again.
   */
  async #enter(): Promise<{ attempt: Promise<Response | undefined> }> {
    const request = (this.request = this.#newest)
    request.signal?.throwIfAborted()

    const { budget } = this.#account.schedule
    const route = budget.route(request.method, request.url.pathname)
    const most = route?.name && budget.isEnforced ? route.maxBytes : Infinity
    const needsLength = request.size === undefined && most < Infinity
    if (request.mustBeRead(!!route?.countsBytes && (needsLength || budget.readsBody(route)))) {
      const reading = request.read(most).then(() => true)
      const patience = this.#startedAt + BODY_TIMEOUT - performance.now()
      if (!(await within(patience, reading))) return { attempt: reading.then(() => undefined) }
    }
    // An unlisted write may be on a part of the app that has no meter, so only the server can fail it.
    const largest = Math.min(route?.maxBytes ?? Infinity, budget.told.bytes?.burst ?? Infinity)
    const isUnpriced = !route?.name && (request.size ?? 0) > largest
    return { attempt: this.#attempt(price(budget, isUnpriced ? undefined : route, request)) }
  }

  async #attempt(call: Call): Promise<Response | undefined> {
    const [account, request] = [this.#account, this.request]
    const finish = await this.#slot
      .wait(call, request.signal)
      .catch((error: unknown) => this.#doubt(error))
    if (finish === 'stale') account.markStale()
    if (typeof finish === 'string') return undefined

    const token = request.renewToken()
    const answer: Answer = { outcome: 'successes', limits: undefined }
    try {
      this.isSent = true
      const response = await account.settings.fetch(request.url.href, request.toInit())
      const { status, headers } = response
      // The write may have landed, and this is the answer to the request that followed it.
      if (response.redirected && !request.isRead) return response

      if (status >= 400 && status < 500) answer.outcome = 'failures'
      if (limitName(headers) !== undefined) account.noteMeter()
      if (status === 403 && limitName(headers) !== undefined) account.markStale()
      if (status === 429) {
        this.isSent = !this.#requeue(headers, call, answer)
        if (this.isSent) return response
        discard(response)
        return undefined
      }
      const limits = rateLimits(headers)
      if (!isCached(headers, request.isRead) && (status < 500 || limits.length > 0))
        answer.limits = limits
      // An unlisted route may accept any token.
      if (response.ok && token && call.route?.name) token.isAccepted = true
      return response
    } finally {
      finish(performance.now(), answer)
    }
  }

  /** The server may allow more by now, so a request does not fail for a budget that is old. */
  #doubt(error: unknown): 'stale' {
    if (!(error instanceof PaceError) || error.limit === 'RateLimit') throw error
    this.#account.markStale()
    const hasTime = error.code !== 'wait-too-long' || performance.now() < this.#slot.deadline
    if (this.#hasDoubtedBudget || !this.#account.isDue || !hasTime) throw error
    this.#hasDoubtedBudget = true
    return 'stale'
  }

  /** Takes a 429, and says whether the request was queued to be sent again. */
  #requeue(headers: Headers, call: Call, answer: Answer): boolean {
    const { schedule, settings } = this.#account
    const wait = waitAfter(headers, this.#refusals++)
    if (wait > MAX_TOLD_WAIT) return false
    const now = performance.now()
    const limit = schedule.refused(call, limitName(headers), now + wait, now)
    if (limit) answer.outcome = undefined
    // A browser may hide the name.
    if (call.route && schedule.budget.isMetered) this.#account.markStale()

    const mayResend =
      this.#resends < settings.maxResends &&
      now + wait <= this.#slot.deadline &&
      !this.request.isStreamed &&
      !this.request.headers.has('dpop')
    // A shared bucket refuses an account until the others have caught up, even for hours.
    if (limit?.rule.kind !== 'shared') this.#resends++
    if (mayResend) schedule.reserve(this.#slot, call, now)
    return mayResend
  }
}
