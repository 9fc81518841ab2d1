import { abortable } from './abort.ts'
import { Account } from './account.ts'
import { Delivery } from './delivery.ts'
import { toCalls, type Work } from './estimate.ts'
import { IdleMap } from './idle-map.ts'
import { Newest, takeMark } from './newest.ts'
import { type PaceOptions, withDefaults } from './options.ts'
import { HeldRequest } from './request.ts'
import { accountOf, hasCredentials } from './tokens.ts'

/** A `fetch` that waits for the server's limits. */
export interface PacedFetch {
  (input: string | URL | Request, init?: RequestInit): Promise<Response>

  /**
   * The least time in milliseconds that some work will take at `service`, behind the requests that
   * wait already. Gives `undefined` if the server tells no budget.
   *
   * `init` carries the account's credentials. It may be left out if this fetch has served exactly
   * one account there. It rejects if the account is not known, or if one of the calls can never fit.
   */
  estimate(service: string | URL, work: Work[], init?: RequestInit): Promise<number | undefined>
}

/**
 * Makes a `fetch` that holds each request until the server has room for it.
 *
 * ```ts
 * const agent = new AtpAgent({ service, fetch: pacedFetch() })
 * ```
 *
 * It learns the budget of each server and account. A server that tells none is paced by its
 * `RateLimit-*` headers and its refusals. A request is sent again only after a 429.
 */
export function pacedFetch(options: PaceOptions = {}): PacedFetch {
  const settings = withDefaults(options)
  const accounts = new IdleMap<Account>((account) => account.isIdle)
  const newests = new IdleMap<Newest>((newest) => newest.isIdle)

  /** Runs `act` on the account of `request`, which is kept until that ends. */
  function withAccount<T>(
    request: HeldRequest,
    act: (account: Account, name: string) => Promise<T>,
  ): Promise<T> {
    const { url, headers, signal } = request
    signal?.throwIfAborted()
    const name = JSON.stringify([url.origin, (settings.account ?? accountOf)(url, headers)])
    const account = accounts.get(name) ?? new Account(url.origin, settings)
    account.active++
    accounts.set(name, account)
    request.token = account.tokens.note(headers)
    return abortable(
      signal,
      act(account, name).finally(() => account.active--),
    )
  }

  async function send(input: string | URL | Request, init?: RequestInit): Promise<Response> {
    const request = new HeldRequest(input, init)
    const mark = takeMark(request)
    return withAccount(request, (account, name) => {
      if (!mark) return new Delivery(account, request).run()
      const newest = newests.get(name + mark.key) ?? new Newest()
      newests.set(name + mark.key, newest)
      return newest.send(account, request, mark.version)
    })
  }

  async function estimate(service: string | URL, work: Work[], init?: RequestInit) {
    const request = new HeldRequest(service, init)
    const isOwn = ({ origin, schedule }: Account) =>
      origin === request.url.origin && schedule.budget.isOwn
    return withAccount(request, (named) => {
      named.markStale()
      const act = () => {
        const mayGuess = named.isUnknown && !hasCredentials(request.headers)
        const [account, ...others] = mayGuess ? [...accounts.values()].filter(isOwn) : [named]
        if (!account || account.isUnknown || others.length > 0) {
          throw new Error("the server does not know whose work this is: pass the account's headers")
        }
        const { schedule } = account
        if (!schedule.budget.isMetered) return Promise.resolve(undefined)
        const calls = work.map((part) => toCalls(schedule.budget, part))
        return Promise.resolve(Math.ceil(schedule.estimate(calls, performance.now())))
      }
      return named.inTurn(request, act, true)
    })
  }

  return Object.assign(send, { estimate })
}
