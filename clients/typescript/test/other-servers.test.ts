// Servers that tell no budget.

import assert from 'node:assert/strict'
import { test } from 'node:test'

import { PaceError, type Wait } from '../src/index.ts'
import { EPOCH, inVirtualTime, ops, paced, range, refusal, SERVICE } from './harness.ts'

/** A stock PDS's limit: a fixed window of a minute, on a clock that is five minutes ahead. */
function fixedWindow(limit: number, points: number, tellsHeaders: boolean) {
  let [spent, resetAt] = [0, 0]
  return () => {
    const now = performance.now()
    if (now >= resetAt) [spent, resetAt] = [0, now + 60_000]
    spent += points
    const headers = tellsHeaders && {
      date: new Date(Date.now() + 300_000).toUTCString(),
      'ratelimit-limit': `${limit}`,
      'ratelimit-remaining': `${Math.max(0, limit - spent)}`,
      'ratelimit-reset': `${EPOCH + 300 + Math.floor(resetAt / 1000)}`,
    }
    if (spent <= limit) return new Response('', { headers: { ...headers } })
    return refusal({ ...headers, 'retry-after': `${Math.ceil((resetAt - now) / 1000)}` })
  }
}

/** A bucket of ten that refills by one a second, and tells only `Retry-After`. */
function tokenBucket() {
  let fullAt = 0
  return () => {
    const wait = fullAt - 9000 - performance.now()
    if (wait > 0) return refusal({ 'retry-after': `${Math.ceil(wait / 1000)}` })
    fullAt = Math.max(fullAt, performance.now()) + 1000
    return undefined
  }
}

/** Makes many writes at once, all of which must pass. */
function crowd(answer: () => Response | undefined, callers: number) {
  return inVirtualTime(async () => {
    const { post, sent } = paced({ answer })
    for (const response of await Promise.all(range(callers).map((n) => post(`${n}`)))) {
      assert.equal(response.status, 200)
    }
    const refusals = range(callers).map(
      (n) => sent.filter(({ body }) => body === `${n}`).length - 1,
    )
    return { mostRefusals: Math.max(...refusals), seconds: performance.now() / 1000 }
  })
}

test('ninety callers all get through, with at most two refusals each', async () => {
  for (const [server, least] of [
    [tokenBucket(), 80],
    [fixedWindow(20, 1, false), 240],
  ] as const) {
    const { mostRefusals, seconds } = await crowd(server, 90)
    assert.ok(mostRefusals <= 2 && seconds <= least * 1.1, `${mostRefusals}, ${seconds} s`)
  }
})

test('headers alone pace a crowd with no refusal, though our clock is off', async () => {
  for (const [points, least] of [
    [3, 540],
    [1, 120],
  ] as const) {
    const { mostRefusals, seconds } = await crowd(fixedWindow(100, points, true), 300)
    assert.ok(mostRefusals === 0 && seconds <= least * 1.1, `${mostRefusals}, ${seconds} s`)
  }
})

/** The time from each of a request's refusals to its resending. */
function gaps(headers: Record<string, string>) {
  return inVirtualTime(async () => {
    const { post, times } = paced({ answer: () => refusal(headers) })
    assert.equal((await post()).status, 429)
    return times()
      .slice(1)
      .map((at, index) => at - (times()[index] ?? NaN) - 10)
  })
}

test('a refusal with no usable wait backs off with jitter, and is resent eight times', async () => {
  for (const told of [undefined, '0', '-1', 'soon', '1e999']) {
    const waits = await gaps(told ? { 'retry-after': told } : {})
    const ratios = [1, 2, 4, 8, 16, 32, 60, 60].map((base, n) => (waits[n] ?? NaN) / base / 1000)
    assert.equal(waits.length, 8)
    assert.ok(
      ratios.every((ratio) => ratio >= 1 && ratio <= 1.52) && new Set(ratios).size > 4,
      waits.join(),
    )
  }
})

test('a short wait is believed twice, and then backed off from', async () => {
  const [first, second, third = 0] = await gaps({ 'retry-after': '0.25' })
  assert.deepEqual([first, second, third >= 1000], [250, 250, true])
})

test('the app hears of each long wait once, and not of short ones', () =>
  inVirtualTime(async () => {
    const heard: Wait[] = []
    const budget = { ops: { perHour: 60, burst: 5, remaining: 0 } }
    const { post } = paced({ budget, onLongWait: (wait) => heard.push(wait) })
    const writes = range(3).map(() => post())
    await writes[0]
    assert.deepEqual(heard[0], { limit: 'ops', waitMs: 60_000 })
    await Promise.all(writes)
    assert.equal(heard.length, 3)

    await paced({ budget: ops(5, 0), onLongWait: () => assert.fail('a second is not long') }).post()
  }))

test('with no hook, a long wait is told to the console once, and a much longer one again', ({
  mock,
}) =>
  inVirtualTime(async () => {
    const warn = mock.method(console, 'warn', () => undefined)
    const waits = [20, 0, 20, 0, 86_400]
    const { post } = paced({
      onLongWait: undefined,
      answer: (_, count) =>
        waits[count - 1] ? refusal({ 'retry-after': `${waits[count - 1] ?? 0}` }) : undefined,
    })
    for (const body of ['a', 'b', 'c']) await post(body)
    assert.deepEqual(
      warn.mock.calls.flatMap((call) => call.arguments as string[]),
      [20, 86_400].map((wait) => `didbot-pace: waiting ${wait} s for the limit "RateLimit"`),
    )
  }))

test('a wait that is certain to pass the bound fails at once, and says how long it was', () =>
  inVirtualTime(async () => {
    const { post } = paced({
      budget: { ops: { perHour: 60, burst: 5, remaining: 0 } },
      maxWaitMs: 5000,
    })
    await assert.rejects(post(), PaceError)
    await assert.rejects(post(), { code: 'wait-too-long', limit: 'ops', waitMs: 60_000 })
    assert.equal(performance.now(), 10)
  }))

test('a wait that is too long for one timer is still waited out', () =>
  inVirtualTime(async () => {
    const days = 30 * 86_400_000
    const budget = { windows: { month: { limit: 1, periodMs: days, routes: ['createRecord'] } } }
    const { post, times } = paced({ budget: () => (performance.now() < 100 ? budget : refusal()) })
    await Promise.all([post(), post()])
    assert.deepEqual(times(), [10, days + 110])
  }))

test('an answer that is no budget is taken for none', async () => {
  const spent = ops(1, 0).ops
  for (const text of [
    '<html>',
    'null',
    JSON.stringify({ ops: { ...spent, perHour: 0 } }),
    JSON.stringify({ ops: { ...spent, burst: '1' } }),
    JSON.stringify({ ops: spent, buckets: { a: { burst: 1 } } }),
    JSON.stringify({ ops: spent, routes: { a: { path: '/{' } } }),
    JSON.stringify({ ops: spent, padding: ' '.repeat(2 ** 20) }),
  ]) {
    await inVirtualTime(async () => {
      const { fetch, post, times } = paced({ budget: () => new Response(text) })
      await post()
      assert.deepEqual(
        [times(), await fetch.estimate(SERVICE, [])],
        [[10], undefined],
        text.slice(0, 80),
      )
    })
  }
})

test('a budget that never ends holds requests for ten seconds', () =>
  inVirtualTime(async () => {
    const { post, times } = paced({ budget: () => new Response(new ReadableStream()) })
    await post()
    assert.deepEqual(times(), [10_000])
  }))
