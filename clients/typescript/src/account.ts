import { fetchBudget } from './fetch-budget.ts'
import type { Settings } from './options.ts'
import type { HeldRequest } from './request.ts'
import { Schedule } from './schedule/schedule.ts'
import { HOUR, MINUTE, SECOND } from './time.ts'
import { TimeSlice } from './time-slice.ts'
import { Tokens } from './tokens.ts'

/** The least time between two fetches, however many refusals there are. Each failure doubles it. */
const FETCH_INTERVAL = SECOND
const MAX_FETCH_INTERVAL = HOUR
/** How often the budget is fetched while a request waits for one of its limits. */
const REFRESH_INTERVAL = MINUTE
/** How many writes may have the budget fetched at once. The first ones may be steps of a login. */
const EAGER_FETCHES = 3

const ignore = () => undefined

interface Fetch {
  at: number
  /** How many in a row have not told the account's own budget. */
  failures: number
  /** If the server did not know the caller, the path of the request whose credentials were sent. */
  unknownAt: string | undefined
}

/** What is known of one account at one server. */
export class Account {
  readonly origin: string
  readonly settings: Settings
  readonly schedule: Schedule
  readonly tokens = new Tokens()
  readonly slice = new TimeSlice()
  /** How many of its requests have not been answered. */
  active = 0
  #firstFetch: Promise<void> | undefined
  #lastFetch: Fetch = { at: -Infinity, failures: 0, unknownAt: undefined }
  #isStale = false
  readonly #lastTurns = { metered: Promise.resolve(), free: Promise.resolve() }

  constructor(origin: string, settings: Settings) {
    this.origin = origin
    this.settings = settings
    this.schedule = new Schedule(settings.marginMs)
  }

  get isIdle(): boolean {
    return this.active === 0 && this.schedule.isIdle(performance.now())
  }

  /** Whether the server has answered that it does not know the caller. */
  get isUnknown(): boolean {
    return this.#lastFetch.unknownAt !== undefined && !this.schedule.budget.isOwn
  }

  /** When a request that waits for a limit of the budget should have it fetched again. */
  get refreshAt(): number {
    return this.#lastFetch.at + Math.max(REFRESH_INTERVAL, this.#interval)
  }

  /** Whether the budget may be out of date, and it is not too soon to fetch it. */
  get isDue(): boolean {
    return this.#isStale && performance.now() >= this.#lastFetch.at + this.#interval
  }

  get #interval(): number {
    const doublings = Math.max(0, this.#lastFetch.failures - 1)
    return Math.min(FETCH_INTERVAL * 2 ** doublings, MAX_FETCH_INTERVAL)
  }

  /** Notes that the budget may be out of date. */
  markStale(): void {
    this.#isStale = true
  }

  /** Notes that an answer came from a meter, which has a budget even if we have failed to get it. */
  noteMeter(): void {
    if (this.#lastFetch.failures > 0) this.markStale()
  }

  /**
   * Runs `act` once the budget is fresh and earlier turns have ended, so that requests reach the
   * schedule in order. A request that is not metered waits for no metered one, and for no fetch but
   * the first.
   */
  async inTurn<T>(request: HeldRequest, act: () => Promise<T>, needsBudget = false): Promise<T> {
    await (this.#firstFetch ??= this.#fetch(request))
    const isMetered = needsBudget || this.#mayBeMetered(request)
    const lane = isMetered ? 'metered' : 'free'
    const turn = this.#lastTurns[lane]
      .then(() => this.slice.pause())
      .then(() => (isMetered ? this.#refresh(request) : undefined))
      .then(act)
    this.#lastTurns[lane] = turn.then(ignore, ignore)
    return turn
  }

  /** Only an account's own budget lists all routes. With any other, every write may be on one. */
  #mayBeMetered({ method, url, isRead }: HeldRequest): boolean {
    const { budget } = this.schedule
    const isWrite = !isRead && !url.pathname.includes('/xrpc/')
    return !!budget.route(method, url.pathname) || (isWrite && !budget.isOwn)
  }

  async #refresh(request: HeldRequest): Promise<void> {
    const { failures, unknownAt } = this.#lastFetch
    const mayHaveLoggedIn =
      this.isUnknown && unknownAt !== request.url.pathname && failures < EAGER_FETCHES
    if (mayHaveLoggedIn || this.isDue) await this.#fetch(request)
  }

  /** Fetches the budget with the credentials of `request`. */
  async #fetch(request: HeldRequest): Promise<void> {
    request.renewToken()
    const told = await fetchBudget(request, this.settings)
    const budget = told === 'unauthorized' ? undefined : told
    // Once a token has expired, the server tells only its defaults.
    const losesAccount = budget?.isDefault && this.schedule.budget.isOwn
    if (budget && !losesAccount) this.schedule.update(budget, performance.now())
    this.#isStale = false
    this.#lastFetch = {
      at: performance.now(),
      failures: budget && !budget.isDefault ? 0 : this.#lastFetch.failures + 1,
      unknownAt: told === 'unauthorized' || budget?.isDefault ? request.url.pathname : undefined,
    }
  }
}
