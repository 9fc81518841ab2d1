// Order, signals, bodies, and what is sent again.

import assert from 'node:assert/strict'
import { getEventListeners, once } from 'node:events'
import { createServer } from 'node:http'
import type { AddressInfo } from 'node:net'
import { text } from 'node:stream/consumers'
import { test } from 'node:test'

import { pacedFetch } from '../src/index.ts'
import {
  APPLY,
  BLOB,
  CREATE,
  inVirtualTime,
  ops,
  paced,
  range,
  refusal,
  SERVICE,
  sleep,
} from './harness.ts'

/** A request's options, with a body that arrives after `delay`. */
function streamed(body: string, headers = {}, delay = 0) {
  const stream = new ReadableStream({
    async pull(controller) {
      if (delay > 0) await sleep(delay)
      controller.enqueue(new TextEncoder().encode(body))
      controller.close()
    },
  })
  return { method: 'POST', body: stream, duplex: 'half', headers }
}

/** With a limit on its size, a body of unknown length is read first. */
const SIZES = { limits: { maxBodyBytes: 100 } }

const refusesFirst = (_: unknown, count: number) =>
  count === 1 ? refusal({ 'retry-after': '1' }) : undefined

test('requests go in order, in whatever form their bodies come', () =>
  inVirtualTime(async () => {
    const { fetch, post, sent } = paced({ budget: { ...ops(3), ...SIZES } })
    const forms = [
      (body: string) => fetch(CREATE, streamed(body, {}, 50)),
      (body: string) => fetch(new Request(CREATE, { method: 'POST', body })),
      (body: string) => fetch(CREATE, new Request(CREATE, { method: 'POST', body })),
      (body: string) => post(new Blob([body])),
      (body: string) => post(new TextEncoder().encode(body)),
      post,
    ]
    const bodies = range(90).map(String)
    await Promise.all(bodies.map(async (body, n) => forms[n % forms.length]?.(body)))
    assert.deepEqual(
      sent.map(({ body }) => body),
      bodies,
    )
  }))

test('a slow body holds later requests back for a second at most', () =>
  inVirtualTime(async () => {
    const { fetch, post, log } = paced({ budget: { ...ops(9), ...SIZES } })
    await Promise.all([fetch(CREATE, streamed('slow', {}, 5000)), post('quick')])
    assert.deepEqual(log(), ['quick at 1000', 'slow at 5000'])
  }))

test('a stream is not read for a server that tells no limit on its size', () =>
  inVirtualTime(async () => {
    const { fetch, times } = paced()
    await fetch(`${SERVICE}/upload`, streamed('slow', {}, 5000))
    assert.deepEqual(times(), [10])
  }))

test('a batch is counted in a stream, in a Blob and after a BOM', () =>
  inVirtualTime(async () => {
    const { fetch, post, times } = paced({ budget: ops(9, 0) })
    const batch = '{"writes":[1,2,3]}'
    await fetch(APPLY, streamed(batch, { 'content-length': batch.length }))
    await post(new Blob([batch]), {}, APPLY)
    await post(`\ufeff${batch}`, {}, APPLY)
    assert.deepEqual(times(), [3010, 6010, 9010])
  }))

test('an endless stream fails as soon as it is over the limit', () =>
  inVirtualTime(async () => {
    const { fetch, sent } = paced({ budget: { limits: { maxBlobBytes: 5000 } } })
    const body = new ReadableStream({ pull: (source) => source.enqueue(new Uint8Array(1000)) })
    await assert.rejects(fetch(BLOB, { ...streamed(''), body }), {
      code: 'too-large',
      limit: 'bytes',
    })
    assert.equal(sent.length, 0)
  }))

test('a 429 is returned if the request cannot be sent twice', async () => {
  for (const [init, status] of [
    [streamed('abc', { 'content-length': 3 }), 429],
    [{ method: 'POST', headers: { dpop: 'proof' } }, 429],
    [streamed('abc'), 200],
  ] as const) {
    const { fetch } = paced({ budget: SIZES, answer: refusesFirst })
    assert.equal((await inVirtualTime(() => fetch(BLOB, init))).status, status)
  }
})

test('a write that may have landed is never sent again, and frees its place in flight', () =>
  inVirtualTime(async () => {
    const lost = new TypeError('fetch failed')
    const { post, log } = paced({
      budget: { calls: { inFlight: 1 } },
      answer({ body }) {
        if (body === 'lost') throw lost
        return new Response('', { status: Number(body), headers: { 'retry-after': '1' } })
      },
    })
    await Promise.all([assert.rejects(post('lost'), lost), post('408'), post('500'), post('503')])
    assert.deepEqual(log(), ['lost at 10', '408 at 10', '500 at 20', '503 at 30'])
  }))

test('an aborted request ends at once, wherever it waits, and spends nothing', () =>
  inVirtualTime(async () => {
    const { fetch, post, log } = paced({ budget: ops(5, 0) })
    const abortAt = async (at: number, send: (signal: AbortSignal) => Promise<Response>) => {
      const controller = new AbortController()
      if (at === 0) controller.abort('stop')
      else setTimeout(() => controller.abort('stop'), at)
      await assert.rejects(send(controller.signal), (reason) => reason === 'stop')
      assert.equal(performance.now(), at)
    }
    await Promise.all([
      ...[0, 5, 500, 200].map((at) => abortAt(at, (signal) => post('aborted', { signal }))),
      abortAt(300, (signal) => fetch(new Request(CREATE, { method: 'POST', signal }))),
      abortAt(400, (signal) =>
        fetch(BLOB, { ...streamed(''), body: new ReadableStream(), signal }),
      ),
      post('kept'),
    ])
    assert.deepEqual(log(), ['kept at 1010'])
  }))

test('requests that share a signal share one listener, and leave none', () =>
  inVirtualTime(async () => {
    const { signal } = new AbortController()
    const { post } = paced({ budget: ops(1) })
    const writes = range(20).map(() => post('', { signal }))
    await sleep(500)
    assert.equal(getEventListeners(signal, 'abort').length, 1)
    await Promise.all(writes)
    await sleep(1)
    assert.equal(getEventListeners(signal, 'abort').length, 0)
  }))

test('a call that needs two busy limits is not starved by calls that need one', () =>
  inVirtualTime(async () => {
    const window = (periodMs: number, route: string) => ({
      limit: 1,
      periodMs,
      routes: [route, 'putRecord'],
    })
    const windows = { a: window(900, 'createRecord'), b: window(1300, 'uploadBlob') }
    const { post, sent } = paced({ budget: { windows } })
    const pair = () => [post(), post('', {}, BLOB)]
    await Promise.all([
      ...pair(),
      post('both', {}, CREATE.replace('create', 'put')),
      ...range(40).flatMap(pair),
    ])
    assert.ok(sent.findIndex(({ body }) => body === 'both') < 15)
  }))

test('a route is found as the meter finds it', async () => {
  const paths = ['/{*rest}', '/a/{id}', '/a/{id}.png', '/a/new', '/xrpc/{method}', '/xrpc/a.b.c']
  const routes = Object.fromEntries(paths.map((path, n) => [`r${n}`, { path, ops: n + 2 }]))
  for (const [path, cost] of Object.entries({
    '/b/c': 2,
    '/a/7': 3,
    '/a/NEW': 3,
    '/a/7.png': 4,
    '/a/new': 5,
    '/xrpc/x.y.z': 6,
    '/xrpc/A.b.%63/': 7,
    '/XRPC/com.atproto.repo.CREATERECORD/': 1,
  })) {
    const { post, times } = paced({ budget: { ...ops(9, 0), routes } })
    await inVirtualTime(() => post('', {}, SERVICE + path))
    assert.deepEqual(times(), [10 + 1000 * cost], path)
  }
})

test('a burst lets the event loop turn, so that the first requests can leave', async ({ mock }) => {
  // Each request keeps the event loop busy for 10 ms.
  let sent = 0
  mock.method(performance, 'now', () => sent * 10)
  mock.timers.enable({ apis: ['setTimeout'] })
  const fetch = pacedFetch({
    fetch(_, { method }) {
      if (method === 'GET') return Promise.resolve(Response.json(ops(9)))
      sent++
      return Promise.resolve(new Response())
    },
  })
  const answers = Promise.all(range(9).map(() => fetch(CREATE, { method: 'POST' })))
  for (let turns = 0, before = 0; sent < 9; turns++, before = sent) {
    mock.timers.tick(1)
    await new Promise(setImmediate)
    assert.ok(sent - before <= 3 && turns < 100, `${sent - before} in turn ${turns}`)
  }
  await answers
})

test('a bad option or request is named', async () => {
  assert.throws(() => pacedFetch({ maxWaitMs: NaN }), /maxWaitMs must be a number from 0 up/)
  await assert.rejects(pacedFetch()('no URL'), TypeError)
})

test('over a socket, a body and its type survive a refusal and a redirect', async (context) => {
  const statuses = [429, 307]
  const server = createServer((request, response) => {
    const status = request.method === 'GET' ? 404 : (statuses.shift() ?? 200)
    const headers = { 'retry-after': '0.001', location: '/moved' }
    void text(request).then((body) =>
      response.writeHead(status, headers).end(`${request.headers['content-type'] ?? ''} ${body}`),
    )
  })
  await once(server.listen(0, '127.0.0.1'), 'listening')
  context.after(() => server.close())
  const url = `http://127.0.0.1:${(server.address() as AddressInfo).port}/`

  const response = await pacedFetch()(url, { method: 'POST', body: 'héllo' })
  assert.equal(await response.text(), 'text/plain;charset=UTF-8 héllo')
  statuses.push(307)
  const manual = new Request(url, { method: 'POST', redirect: 'manual' })
  assert.equal((await pacedFetch()(manual)).status, 307)
})

test('over a socket, a write whose redirect is refused is not sent again', async (context) => {
  let items = 0
  const server = createServer(({ method, url }, response) => {
    items += Number(method === 'POST')
    const status = method === 'POST' ? 303 : url === '/items' ? 429 : 404
    response.writeHead(status, { 'retry-after': '0.001', location: '/items' }).end()
  })
  await once(server.listen(0, '127.0.0.1'), 'listening')
  context.after(() => server.close())
  const url = `http://127.0.0.1:${(server.address() as AddressInfo).port}/items`

  const { status } = await pacedFetch()(url, { method: 'POST', body: '{}' })
  assert.deepEqual([status, items], [429, 1])
})
