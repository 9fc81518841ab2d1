import type { Budget } from './budget/budget.ts'
import { fetchBudget } from './fetch-budget.ts'
import type { Settings } from './options.ts'
import type { HeldRequest } from './request.ts'
import { Schedule } from './schedule/schedule.ts'
import { HOUR, SECOND } from './time.ts'
import { TimeSlice } from './time-slice.ts'
import { Tokens } from './tokens.ts'

/** The least time between two fetches, however many refusals there are. Each failure doubles it. */
const FETCH_INTERVAL = SECOND
/** A server that told no budget may have gained a meter since. */
const MAX_FETCH_INTERVAL = HOUR

const ignore = () => undefined

interface Fetch {
  at: number
  /**
   * Whether a metered request caused it. Any other, such as a login, may have had no credentials,
   * and then the server told only its defaults.
   */
  wasMetered: boolean
  /** How many in a row have failed. */
  failures: number
}

/** What is known of one account at one server. */
export class Account {
  readonly settings: Settings
  readonly metered: Schedule
  /** For requests that the budget does not price. Only refusals and headers hold them back. */
  readonly unmetered: Schedule
  readonly tokens = new Tokens()
  readonly slice = new TimeSlice()
  /** How many of its requests have not been answered. */
  active = 0
  #lastFetch: Fetch | undefined
  #isStale = false
  #lastTurn = Promise.resolve()

  constructor(settings: Settings) {
    this.settings = settings
    this.metered = new Schedule(settings.marginMs)
    this.unmetered = new Schedule(settings.marginMs)
  }

  get isIdle(): boolean {
    const now = performance.now()
    return this.active === 0 && this.metered.isIdle(now) && this.unmetered.isIdle(now)
  }

  /** Runs `act` once all earlier turns have ended, so that requests reach a schedule in order. */
  inTurn<T>(act: () => Promise<T>): Promise<T> {
    const turn = this.#lastTurn.then(() => this.slice.pause()).then(act)
    this.#lastTurn = turn.then(ignore, ignore)
    return turn
  }

  /** Notes that the budget may be out of date. */
  markStale(): void {
    this.#isStale = true
  }

  /** Fetches the budget with the credentials of `request`, if it is unknown or stale. */
  async refresh(request: HeldRequest, needsOwnBudget = false): Promise<void> {
    const isMetered = () =>
      needsOwnBudget || !!this.metered.budget.routes.find(request.method, request.url.pathname)
    const last = this.#lastFetch
    if (last && (last.wasMetered || !isMetered())) {
      const interval = FETCH_INTERVAL * 2 ** Math.max(0, last.failures - 1)
      const isWanted = last.failures > 0 || this.#isStale
      if (!isWanted || performance.now() - last.at < Math.min(interval, MAX_FETCH_INTERVAL)) return
    }
    const budget = await fetchBudget(request, this.settings)
    const isGood = budget && !this.#losesTheAccount(budget)
    if (isGood) this.metered.update(budget, performance.now())
    const failures = isGood ? 0 : (last?.failures ?? 0) + 1
    this.#isStale = false
    this.#lastFetch = { at: performance.now(), wasMetered: isMetered(), failures }
  }

  /**
   * Whether `budget` is only the server's defaults, although we know the account's own. That
   * happens when a token expires during a long wait.
   */
  #losesTheAccount({ told }: Budget): boolean {
    const knowsAccount = this.metered.budget.told.ops?.remaining !== undefined
    return knowsAccount && !!told.ops && told.ops.remaining === undefined
  }
}
