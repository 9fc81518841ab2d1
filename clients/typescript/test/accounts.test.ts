import assert from 'node:assert/strict'
import { test } from 'node:test'

import { PasswordSession } from '@atproto/lex-password-session'

import { pacedSession } from '../src/index.ts'
import {
  CREATE,
  EPOCH,
  inVirtualTime,
  ops,
  paced,
  range,
  type Seen,
  SERVICE,
  sleep,
} from './harness.ts'

const HOUR = 3600

/** A request's options, with a token that expires `seconds` into the test. */
function signed(sub: string, seconds: number, scope = 'access') {
  const claims = Buffer.from(JSON.stringify({ sub, scope, exp: EPOCH + seconds }))
  return { headers: { authorization: `Bearer e30.${claims.toString('base64url')}.signature` } }
}

function expiryOf({ headers }: Seen): number {
  const claims = Buffer.from(headers.get('authorization')?.split('.')[1] ?? '', 'base64url')
  return (JSON.parse(claims.toString()) as { exp: number }).exp - EPOCH
}

test('each server and account has its own budget', () =>
  inVirtualTime(async () => {
    const { post, fetched, times } = paced({ budget: ops(1) })
    await Promise.all([
      post('', signed('alice', HOUR)),
      post('', signed('bob', HOUR)),
      post('', signed('alice', HOUR), CREATE.replace(SERVICE, `${SERVICE}:81`)),
      post('', { headers: { 'x-api-key': 'a' } }),
      post('', { headers: { 'x-api-key': 'b' } }),
      post('', { headers: { cookie: 'id=a' } }),
      post('', signed('alice', 2 * HOUR)),
    ])
    assert.deepEqual(times(), [10, 10, 10, 10, 10, 10, 1110])
    assert.equal(fetched.length, 6)
  }))

test('the app may name the account', () =>
  inVirtualTime(async () => {
    const { post, times } = paced({ budget: ops(1), account: () => 'me' })
    await Promise.all(['a', 'b'].map((key) => post('', { headers: { authorization: key } })))
    assert.deepEqual(times(), [10, 1110])
  }))

test('an account that still owes is not forgotten among many', () =>
  inVirtualTime(async () => {
    const { post, times } = paced({ budget: ops(1) })
    await post('', signed('alice', HOUR))
    await Promise.all(range(200).map((n) => post('', signed(`${n}`, HOUR))))
    await post('', signed('alice', HOUR))
    assert.equal(times().at(-1), 1110)
  }))

test('the budget is fetched with the credentials of the request, and nothing of its body', () =>
  inVirtualTime(async () => {
    const { post, fetched } = paced({ budget: ops(1), budgetPath: '/v1/usage' })
    const headers = { 'x-key': 'k', cookie: 'c', 'content-type': 'a/b', 'idempotency-key': 'i' }
    await post('text', { headers }, `${CREATE}?key=q`)
    await post('text', { headers: { authorization: 'DPoP token', dpop: 'proof' } })
    assert.deepEqual(
      fetched.map(({ url, headers, body }) => [url, Object.fromEntries(headers), body]),
      [
        [`${SERVICE}/v1/usage?key=q`, { 'x-key': 'k', cookie: 'c' }, ''],
        [`${SERVICE}/v1/usage`, {}, ''],
      ],
    )
  }))

/** Three writes an hour apart, whose token expires before the third. Gives the tokens that went. */
function withLaterToken(later: RequestInit, status = 200) {
  return inVirtualTime(async () => {
    const budget = { ops: { perHour: 1, burst: 1 } }
    const { fetch, post, sent } = paced({ budget, answer: () => new Response('', { status }) })
    const writes = range(3).map(() => post('write', signed('alice', 1.5 * HOUR)))
    await sleep(1000)
    await fetch(`${SERVICE}/xrpc/a.b.c`, later)
    await Promise.all(writes)
    return sent.filter(({ body }) => body).map((seen) => expiryOf(seen) / HOUR)
  })
}

test('a request whose token expires while it waits goes with the refreshed one', async () => {
  assert.deepEqual(await withLaterToken(signed('alice', 9 * HOUR)), [1.5, 1.5, 9])
})

test('a token is never replaced by one of another account or scope, or if it was not accepted', async () => {
  assert.deepEqual(await withLaterToken(signed('bob', 9 * HOUR)), [1.5, 1.5, 1.5])
  assert.deepEqual(await withLaterToken(signed('alice', 9 * HOUR, 'refresh')), [1.5, 1.5, 1.5])
  assert.deepEqual(await withLaterToken(signed('alice', 9 * HOUR), 400), [1.5, 1.5, 1.5])
})

test('a token that was replaced before the request was made stays as it is', () =>
  inVirtualTime(async () => {
    const { post, sent } = paced()
    for (const expiry of [1, HOUR, 1]) await post('', signed('alice', expiry))
    assert.deepEqual(sent.map(expiryOf), [1, HOUR, 1])
  }))

test('work in a paced session outlives any number of tokens', () =>
  inVirtualTime(async () => {
    const written: string[] = []
    const tokens = () => ({ accessJwt: `${performance.now() + 2 * HOUR * 1000}`, refreshJwt: 'r' })
    const profile = { did: 'did:plc:aaaaaaaaaaaaaaaaaaaaaaaa', handle: 'alice.test' } as const
    const pds = async (input: string | URL | Request, init?: RequestInit) => {
      const request = new Request(input, init)
      if (request.url.endsWith('Session')) return Response.json({ ...profile, ...tokens() })
      if (request.url.endsWith('_budget')) {
        return Response.json({ ops: { perHour: 1, burst: 1, remaining: 0 } })
      }
      const expiry = Number(request.headers.get('authorization')?.split(' ')[1])
      if (expiry < performance.now())
        return Response.json({ error: 'ExpiredToken' }, { status: 400 })
      written.push(await request.text())
      return new Response()
    }
    const data = { ...profile, ...tokens(), service: SERVICE }
    const session = pacedSession(new PasswordSession(data, { fetch: pds }), {
      onLongWait: () => undefined,
    })
    assert.equal(await session.estimate([{ calls: 7 }]), 7 * HOUR * 1000)
    const bodies = range(7).map(String)
    const path = new URL(CREATE).pathname
    await Promise.all(bodies.map((body) => session.fetchHandler(path, { method: 'POST', body })))
    assert.deepEqual([written, session.did], [bodies, profile.did])
  }))

test("an estimate with no credentials is the only account's, and never the defaults'", () =>
  inVirtualTime(async () => {
    const { fetch, post } = paced({
      budget: ({ headers }) =>
        headers.has('authorization') ? ops(1500, 1) : { ops: { perHour: 3600, burst: 1500 } },
    })
    const estimate = () => fetch.estimate(SERVICE, [{ calls: 1440 }])
    await assert.rejects(estimate(), /pass the account's headers/)
    await post('', signed('alice', HOUR))
    assert.equal(Math.round(((await estimate()) ?? 0) / 60_000), 24)
    await post('', signed('bob', HOUR))
    await assert.rejects(estimate(), /pass the account's headers/)
  }))

test('an estimate is that of the slowest limit, behind the requests that wait', () =>
  inVirtualTime(async () => {
    const follows = { collections: ['app.bsky.graph.*'], perHour: 60, burst: 10 }
    const { fetch, post } = paced({ budget: { ...ops(10), buckets: { follows } } })
    const follow = { calls: 70, collection: 'app.bsky.graph.follow' }
    const batches = { calls: 10, route: 'applyWrites', writes: 10 }
    assert.equal(await fetch.estimate(SERVICE, [follow, batches]), 3_600_000)
    assert.equal(await fetch.estimate(SERVICE, [batches]), 90_000)
    await assert.rejects(fetch.estimate(SERVICE, [{ ...batches, writes: 11 }]), { limit: 'ops' })
    await assert.rejects(fetch.estimate(SERVICE, [{ calls: 1, route: 'post' }]), /no route "post"/)
    await assert.rejects(fetch.estimate(SERVICE, [{ calls: NaN }]), /calls must be/)

    const writes = range(25).map(() => post())
    assert.equal(await fetch.estimate(SERVICE, [{ calls: 5 }]), 20_000)
    await Promise.all(writes)
  }))
