// Replays the vectors that the Rust pacer made. `tests/e2e/pace/vectors/script.rs` describes them.

import assert from 'node:assert/strict'
import { readFileSync } from 'node:fs'
import { test } from 'node:test'

import { PaceError, pacedFetch } from '../src/index.ts'
import { inVirtualTime, redirected, SERVICE, sleep } from './harness.ts'

interface Case {
  name: string
  marginMs: number
  maxWaitMs?: number
  budgetPath?: string
  budgets: { from: number; budget: unknown }[]
  fetched: number[]
  requests: {
    at: number
    method: string
    path: string
    headers?: Record<string, string>
    body?: string
    answers?: {
      status: number
      after: number
      headers: Record<string, string>
      redirected?: true
    }[]
    sent: number[]
    result: number | string
  }[]
}

const file = readFileSync(new URL('../../vectors.json', import.meta.url), 'utf8')
const { answerMs, cases } = JSON.parse(file) as { answerMs: number; cases: Case[] }
assert.notEqual(cases.length, 0)

async function replay({ marginMs, maxWaitMs, budgetPath, budgets, requests }: Case) {
  const fetched: number[] = []
  const sent = requests.map((): number[] => [])

  async function server(url: string, init: RequestInit): Promise<Response> {
    const now = performance.now()
    if (new URL(url).pathname === (budgetPath ?? '/xrpc/_budget')) {
      fetched.push(now)
      const told = budgets.findLast(({ from }) => from <= now)
      await sleep(answerMs)
      return told ? Response.json(told.budget) : new Response('', { status: 404 })
    }
    const index = Number(new Headers(init.headers).get('x-index'))
    const answer = requests[index]?.answers?.[sent[index]?.length ?? 0]
    sent[index]?.push(now)
    await sleep(answer?.after ?? answerMs)
    const response = new Response('', answer)
    return answer?.redirected ? redirected(response) : response
  }

  const onLongWait = () => undefined
  const fetch = pacedFetch({ fetch: server, onLongWait, marginMs, maxWaitMs, budgetPath })
  const results = requests.map(async ({ at, method, path, headers, body = null }, index) => {
    await sleep(at)
    const result = await fetch(SERVICE + path, {
      method,
      body,
      headers: { ...headers, 'x-index': `${index}` },
    }).then(
      (response) => response.status,
      (error: unknown) => (error instanceof PaceError ? error.limit : error),
    )
    return { sent: sent[index], result }
  })
  return { requests: await Promise.all(results), fetched }
}

for (const vector of cases) {
  test(vector.name, async () => {
    const requests = vector.requests.map(({ sent, result }) => ({ sent, result }))
    assert.deepEqual(await inVirtualTime(() => replay(vector)), {
      requests,
      fetched: vector.fetched,
    })
  })
}
