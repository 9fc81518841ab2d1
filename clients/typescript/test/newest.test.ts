import assert from 'node:assert/strict'
import { test } from 'node:test'

import { keepNewest } from '../src/index.ts'
import { CREATE, inVirtualTime, ops, paced, range, refusal, sleep } from './harness.ts'

const CARD = { headers: keepNewest('card ✓') }

test('only the newest value goes when there is room, and every caller gets an answer', () =>
  inVirtualTime(async () => {
    const { post, log, sent } = paced({ budget: ops(2, 0) })
    const answers = range(25).map(async (n) => {
      await sleep(100 * n)
      return (await post(`${n}`, CARD)).text()
    })
    const expected = range(25).map((n) => `${Math.min(24, Math.max(1, Math.ceil(n / 10)) * 10)}`)
    assert.deepEqual(await Promise.all(answers), expected)
    assert.deepEqual(log(), ['10 at 1010', '20 at 2010', '24 at 3010'])
    assert.ok(sent.every(({ headers }) => !headers.has('didbot-keep-newest')))
  }))

test('a newer value keeps the place of the one that it replaces, and keys are apart', () =>
  inVirtualTime(async () => {
    const { post, log } = paced({ budget: ops(2, 0) })
    const writes = [
      post('old', CARD),
      post('other', { headers: keepNewest('other') }),
      post('plain'),
    ]
    await sleep(500)
    await Promise.all([...writes, post('new', CARD)])
    assert.deepEqual(log(), ['new at 1010', 'other at 2010', 'plain at 3010'])
  }))

test('a key has one request in flight, and a refused value yields to a newer one', () =>
  inVirtualTime(async () => {
    const { post, log } = paced({
      answer: ({ body }) => (body === 'b' ? refusal({ 'retry-after': '1' }) : undefined),
    })
    const set = (body: string, at: number) => sleep(at).then(() => post(body, CARD))
    await Promise.all([set('a', 0), set('b', 15), set('c', 500)])
    assert.deepEqual(log(), ['a at 10', 'b at 20', 'c at 1030'])
  }))

test('if the newest is aborted or too large, the one before it goes', () =>
  inVirtualTime(async () => {
    const { post, log } = paced({ budget: { ...ops(2, 0), limits: { maxBodyBytes: 8 } } })
    const controller = new AbortController()
    setTimeout(() => controller.abort(), 500)
    await Promise.all([
      post('kept', CARD),
      assert.rejects(post('aborted', { ...CARD, signal: controller.signal }), {
        name: 'AbortError',
      }),
      assert.rejects(post('far too large', CARD), { code: 'too-large' }),
    ])
    assert.deepEqual(log(), ['kept at 1010'])
  }))

test('if the newest may have landed, no older one is sent over it', () =>
  inVirtualTime(async () => {
    const { post, log } = paced({ answer: () => assert.fail('lost') })
    await Promise.all(['old', 'new'].map((body) => assert.rejects(post(body, CARD), /lost/)))
    assert.deepEqual(log(), ['new at 10'])
  }))

test('a value that its client sends again after a token refresh overwrites no newer one', async () => {
  // A write is made at each of these times, with a token that has expired.
  const times = [100, 102, 104, 115, 130]
  for (const budget of [ops(2, 0), ops(20)]) {
    for (const refreshMs of [
      [0, 0, 0, 0, 0],
      [50, 40, 30, 20, 0],
      [3, 3, 3, 3, 3],
      [5000, 0, 0, 0, 0],
      [0, 0, 0, 0, 5000],
    ]) {
      await inVirtualTime(async () => {
        const { post, sent } = paced({
          budget,
          answer: ({ url }) =>
            url.endsWith('new') ? undefined : new Response('', { status: 400 }),
        })
        const write = async (at: number, n: number) => {
          await sleep(at)
          const init = { headers: keepNewest('card') }
          const response = await post(`${n}`, init, `${CREATE}?token=old`)
          if (response.ok) return true
          await sleep(refreshMs[n] ?? 0)
          return (await post(`${n}`, init, `${CREATE}?token=new`)).ok
        }
        assert.ok((await Promise.all(times.map(write))).every(Boolean))
        const written = sent.filter(({ url }) => url.endsWith('new')).map(({ body }) => body)
        assert.deepEqual([written, written.at(-1)], [written.toSorted(), '4'])
      })
    }
  }
})
