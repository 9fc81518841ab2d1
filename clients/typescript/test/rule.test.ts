// The rule, against random servers: a paced client never repeats a write that landed, and never
// holds a request that no limit which it was told of applies to.

import assert from 'node:assert/strict'
import { test } from 'node:test'

import { pacedFetch } from '../src/index.ts'
import { EPOCH, inVirtualTime, range, redirected, refusal, SERVICE, sleep } from './harness.ts'

const SEEDS = 60
const ANSWER_MS = 10
const PERIOD_S = 600
const USERS = ['alice', 'bob']
/** No route that the account pays for. With a budget, `/notes` is one, and its ops run out. */
const PATHS = ['/xrpc/a.b.one1', '/xrpc/a.b.two2', '/v1/free', '/v2/free', '/login', '/notes']
const FATES = ['ok', 'ok', 'ok', 'redirect', 'error', 'lost', 'silent', 'cached'] as const
const BUDGET = {
  ops: { perHour: 60, burst: 2, remaining: 2 },
  routes: { free: { path: '/{version}/free', payer: 'nobody' } },
}

/** The ways in which a server tells that `left` of 2 remain for so many seconds. */
const DIALECTS: ((left: number, seconds: number) => Record<string, string>)[] = [
  () => ({}),
  (left, seconds) => ({ ratelimit: `limit=2, remaining=${left}, reset=${seconds}` }),
  (left, seconds) => ({ ratelimit: `"day";r=${left};t=${seconds}` }),
  (left, seconds) => ({
    'ratelimit-limit': '2',
    'ratelimit-remaining': `${left}`,
    'ratelimit-reset': `${EPOCH + Math.floor(performance.now() / 1000) + seconds}`,
  }),
]

function picker(seed: number) {
  let state = seed + 1
  return <T>(choices: readonly T[]): T => {
    state = (state * 48_271) % 2_147_483_647
    return choices[(state >> 8) % choices.length] as T
  }
}

async function check(seed: number): Promise<void> {
  const pick = picker(seed)
  const [hasBudget, dialect] = [pick([false, true]), pick(DIALECTS)]
  // Each user has a limit on two paths: a fixed window that admits two requests.
  const limited = USERS.flatMap((user) => [pick(PATHS), pick(PATHS)].map((path) => user + path))
  const windows = new Map(limited.map((key) => [key, { spent: 0, endsAt: 0 }]))
  const requests = range(40).map((index) => ({
    ...{ at: 1000 * index, user: pick(USERS), path: pick(PATHS), fate: pick(FATES) },
    ...{ sentAt: Infinity, landed: 0 },
  }))

  async function server(url: string, init: RequestInit): Promise<Response> {
    const [now, headers] = [performance.now(), new Headers(init.headers)]
    const request = requests[Number(headers.get('x-index'))]
    await sleep(ANSWER_MS)
    if (url.endsWith('_budget') || !request) {
      const isKnown = hasBudget && headers.has('authorization')
      return Response.json(BUDGET, { status: isKnown ? 200 : 404 })
    }
    request.sentAt = Math.min(request.sentAt, now)
    let told = {}
    const window = windows.get(request.user + request.path)
    if (window) {
      if (now >= window.endsAt) Object.assign(window, { spent: 0, endsAt: now + PERIOD_S * 1000 })
      const seconds = Math.ceil((window.endsAt - now) / 1000)
      told = dialect(Math.max(0, 2 - ++window.spent), seconds)
      if (window.spent > 2) return refusal({ ...told, 'retry-after': `${seconds}` })
    }
    request.landed++
    if (request.fate === 'lost') throw new TypeError('fetch failed')
    if (request.fate === 'silent') return new Promise(() => undefined)
    if (request.fate === 'redirect') return redirected(refusal({ 'retry-after': '60' }))
    if (request.fate === 'cached') told = { ratelimit: '"old";r=0;t=3600', age: '7200' }
    return new Response('', { status: request.fate === 'error' ? 503 : 200, headers: told })
  }

  const fetch = pacedFetch({ fetch: server, maxResends: 99, onLongWait: () => undefined })
  for (const [index, { at, user, path }] of requests.entries()) {
    const headers = { 'x-index': `${index}`, ...(path !== '/login' && { authorization: user }) }
    const init = { method: 'POST', headers, body: JSON.stringify({ identifier: user }) }
    sleep(at)
      .then(() => fetch(SERVICE + path, init))
      .catch(() => undefined)
  }
  await sleep(20 * PERIOD_S * 1000)

  for (const [index, { at, user, path, sentAt, landed }] of requests.entries()) {
    const name = `seed ${seed}, request ${index}`
    assert.equal(landed, 1, name)
    const isFree = !windows.has(user + path) && !(hasBudget && path === '/notes')
    // An account's first request waits for its budget.
    if (isFree) assert.ok(sentAt <= at + ANSWER_MS, `${name} was held for ${sentAt - at} ms`)
  }
}

test('every write lands once, and only a request with a limit is held', async () => {
  for (const seed of range(SEEDS)) await inVirtualTime(() => check(seed))
})
