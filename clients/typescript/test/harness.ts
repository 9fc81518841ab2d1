// A virtual clock, and a server that is only a function.

import { install } from '@sinonjs/fake-timers'

import { type PaceOptions, pacedFetch } from '../src/index.ts'

export const SERVICE = 'http://127.0.0.1'
export const CREATE = `${SERVICE}/xrpc/com.atproto.repo.createRecord`
export const APPLY = `${SERVICE}/xrpc/com.atproto.repo.applyWrites`
export const BLOB = `${SERVICE}/xrpc/com.atproto.repo.uploadBlob`
/** The date at which virtual time starts, in Unix seconds. */
export const EPOCH = 1_700_000_000

export function sleep(ms: number): Promise<void> {
  return new Promise((resolve) => setTimeout(resolve, ms))
}

/** Runs `act` on a clock that starts at 0 and jumps from timer to timer. No timer may outlast it. */
export async function inVirtualTime<T>(act: () => Promise<T>): Promise<T> {
  const clock = install({
    now: EPOCH * 1000,
    toFake: ['setTimeout', 'clearTimeout', 'performance', 'Date'],
  })
  try {
    const state = { isDone: false }
    const result = act().finally(() => (state.isDone = true))
    result.catch(() => undefined)
    for (let idleTurns = 0; ;) {
      await new Promise(setImmediate)
      if (state.isDone) break
      idleTurns = clock.countTimers() > 0 ? 0 : idleTurns + 1
      if (idleTurns > 100) throw new Error('it waits, and no timer is set')
      clock.next()
    }
    const value = await result
    clock.tick(0)
    if (clock.countTimers() > 0) throw new Error('a timer would keep the process alive')
    return value
  } finally {
    clock.uninstall()
  }
}

export interface Seen {
  at: number
  url: string
  headers: Headers
  body: string
}

interface Script extends PaceOptions {
  /** Without it, the budget's path is answered with 404. */
  budget?: object | ((request: Seen) => object)
  answer?: (request: Seen, count: number) => Response | undefined
}

/** A paced fetch before a server that answers after 10 ms, by default with the request's body. */
export function paced({ budget, answer, ...options }: Script = {}) {
  const [fetched, sent]: [Seen[], Seen[]] = [[], []]
  const fetch = pacedFetch({
    onLongWait: () => undefined,
    ...options,
    async fetch(url, init) {
      const seen = { at: performance.now(), url, headers: new Headers(init.headers), body: '' }
      const isBudget = new URL(url).pathname.endsWith(options.budgetPath ?? '/xrpc/_budget')
      const count = (isBudget ? fetched : sent).push(seen)
      seen.body = await new Response(init.body).text()
      const told: unknown = isBudget && (typeof budget === 'function' ? budget(seen) : budget)
      const response = isBudget ? undefined : answer?.(seen, count)
      await sleep(10)
      if (!isBudget) return response ?? new Response(seen.body)
      return told instanceof Response
        ? told
        : Response.json(told ?? {}, { status: told ? 200 : 404 })
    },
  })
  const post = (body: BodyInit = '{}', init: RequestInit = {}, url = CREATE) =>
    fetch(url, { method: 'POST', body, ...init })
  const log = () => sent.map(({ at, body }) => `${body} at ${at}`)
  return { fetch, post, fetched, sent, log, times: () => sent.map(({ at }) => at) }
}

/** A budget whose ops refill by one a second. */
export function ops(burst: number, remaining = burst) {
  return { ops: { perHour: 3600, burst, remaining } }
}

export function refusal(headers: Record<string, string> = {}): Response {
  return new Response('', { status: 429, headers })
}

/** A response as `fetch` gives it once it has followed a redirect. */
export function redirected(response: Response): Response {
  return Object.defineProperty(response, 'redirected', { value: true })
}

export function range(count: number): number[] {
  return Array.from({ length: count }, (_, index) => index)
}
