import { Budget } from './budget/budget.ts'
import { parseJson } from './json.ts'
import type { Settings } from './options.ts'
import type { HeldRequest } from './request.ts'
import { discard, readBytes } from './stream.ts'
import { SECOND, within } from './time.ts'

const MAX_BUDGET_BYTES = 2 ** 20
const TIMEOUT = 10 * SECOND

/** The headers that are about one request's body, response or destination, and not its sender. */
const FOR_ONE_REQUEST =
  /^(accept|content-|if-|x-http-method)|^(atproto-proxy|connection|digest|dpop|expect|idempotency-key|range|te|trailer|transfer-encoding|upgrade)$/

/** Fetches the budget of the account that makes `request`. Gives `undefined` if none is told. */
export async function fetchBudget(
  request: HeldRequest,
  { fetch, budgetPath }: Settings,
): Promise<Budget | 'unauthorized' | undefined> {
  // Credentials may be in any header or in the query, so this keeps all that it can.
  const url = new URL(request.url)
  const prefix = url.pathname.slice(0, Math.max(0, url.pathname.lastIndexOf('/xrpc/')))
  url.pathname = budgetPath ?? `${prefix}/xrpc/_budget`
  const headers = new Headers([...request.headers].filter(([name]) => !FOR_ONE_REQUEST.test(name)))
  // A DPoP proof is good for one request, and its token is no good without a proof.
  if (request.headers.has('dpop')) headers.delete('authorization')

  const timeout = new AbortController()
  const read = async (): ReturnType<typeof fetchBudget> => {
    const own = { method: 'GET', headers, body: null, integrity: '', signal: timeout.signal }
    // A redirect would take an API key to wherever it leads.
    const options = { cache: 'no-store', redirect: 'manual' } as const
    const response = await fetch(url.href, { ...request.toInit(), ...own, ...options })
    if (!response.ok || !response.body) {
      discard(response)
      return [401, 403].includes(response.status) ? 'unauthorized' : undefined
    }
    const bytes = await readBytes(response.body, MAX_BUDGET_BYTES)
    return bytes && new Budget(parseJson(new TextDecoder().decode(bytes)))
  }
  const budget = await within(TIMEOUT, read()).catch(() => undefined)
  if (!budget) timeout.abort()
  return budget
}
