import type { Account } from './account.ts'
import type { Call } from './budget/budget.ts'
import { PaceError } from './error.ts'
import { price, priceUnmetered } from './price.ts'
import type { HeldRequest } from './request.ts'
import { rateLimit, waitAfter } from './response.ts'
import type { Schedule } from './schedule/schedule.ts'
import { PendingSlot } from './slot.ts'
import { discard } from './stream.ts'
import { DAY, SECOND, within } from './time.ts'

/** The longest wait of a refusal that is waited out. It is the longest window of a stock PDS. */
const MAX_RETRY_AFTER = DAY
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

  constructor(account: Account, request: HeldRequest) {
    this.request = this.#newest = request
    this.#account = account
    this.#slot = new PendingSlot(account.settings, account.slice)
  }

  /** Has `request` go in place of the one that waits. */
  replace(request: HeldRequest): void {
    this.#newest = request
    this.#slot.interrupt()
  }

  async run(): Promise<Response> {
    try {
      for (;;) {
        const response = await this.#attempt()
        if (response) return response
      }
    } catch (error) {
      // The server may allow more by now than the budget says.
      if (error instanceof PaceError) this.#account.markStale()
      throw error
    } finally {
      this.#slot.cancel()
    }
  }

  /** Gives `undefined` if the request must be priced again. */
  async #attempt(): Promise<Response | undefined> {
    const account = this.#account
    const entered = await account.inTurn(() => this.#enter())
    if ('reading' in entered) {
      await entered.reading
      return undefined
    }
    const finish = await entered.slot
    if (finish === 'stale') account.markStale()
    if (typeof finish === 'string') return undefined

    const { request } = this
    const token = request.renewToken()
    let told
    try {
      this.isSent = true
      const response = await account.settings.fetch(request.url.href, request.toInit())
      if (response.status === 429) {
        this.isSent = !this.#requeue(response.headers, entered.schedule, entered.call)
        if (this.isSent) return response
        discard(response)
        return undefined
      }
      told = rateLimit(response.headers)
      if (told && account.metered.budget.hasLimitOf(told.limit)) told = undefined
      // An error may have been answered before the server's limiter saw the request.
      if (response.ok) told ??= null
      if (response.ok && token && entered.schedule === account.metered) token.isAccepted = true
      return response
    } finally {
      finish(performance.now(), told)
    }
  }

  /** Prices the request and asks for its slot, unless its body takes long to read. */
  async #enter() {
    const account = this.#account
    const request = (this.request = this.#newest)
    request.signal?.throwIfAborted()
    request.renewToken()
    await account.refresh(request)

    const { budget } = account.metered
    const route = budget.routes.find(request.method, request.url.pathname)
    const needsBody = route?.countsBytes && (request.size === undefined || budget.readsBody(route))
    if (request.mustBeRead(!!needsBody)) {
      const most = route && budget.isEnforced ? route.maxBytes : Infinity
      const reading = request.read(most).then(() => true)
      const patience = this.#startedAt + BODY_TIMEOUT - performance.now()
      if (!(await within(patience, reading))) return { reading }
    }
    const schedule = route ? account.metered : account.unmetered
    const call = route ? price(budget, route, request) : priceUnmetered(request)
    return { schedule, call, slot: this.#slot.wait(schedule, call, request.signal) }
  }

  /** Takes a 429, and says whether the request was queued to be sent again. */
  #requeue(headers: Headers, schedule: Schedule, call: Call): boolean {
    const wait = waitAfter(headers, this.#refusals++)
    if (wait > MAX_RETRY_AFTER) return false
    const [now, limit] = [performance.now(), headers.get('ratelimit-name')]
    schedule.refused(call, limit, now + wait, now)
    // A refusal with no name has emptied our buckets, though it may not be the meter's.
    if (limit !== null || schedule.budget.told.ops) this.#account.markStale()

    const mayResend =
      this.#resends < this.#account.settings.maxResends &&
      now + wait <= this.#slot.deadline &&
      !this.request.isStreamed &&
      !this.request.headers.has('dpop')
    // A shared bucket refuses an account until the others have caught up, even for hours.
    if (!schedule.budget.told.buckets.get(limit ?? '')?.shared) this.#resends++
    if (mayResend) schedule.reserve(this.#slot, call, now)
    return mayResend
  }
}
