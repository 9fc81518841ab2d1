// The CPU time of a request, from the call to its answer, as the queue grows.

import { pacedFetch } from '../src/index.ts'
import { inVirtualTime, range, SERVICE } from './harness.ts'

const CALLS = 20_000
const ROUNDS = 5

/** Two windows that all calls share bind by turns, and each channel has its own. */
const window = (limit: number, periodMs: number) => ({ limit, periodMs, routes: ['send'] })
const budget = {
  routes: { send: { path: '/channels/{channel}' } },
  windows: {
    channel: { ...window(5, 1000), scope: 'channel' },
    long: window(50, 1000),
    short: window(20, 300),
  },
}

/** Makes `waiting` calls at once and lets them drain, until `CALLS` are made. Gives µs for each. */
async function cost(waiting: number, channels: number): Promise<number> {
  const { signal } = new AbortController()
  globalThis.gc?.()
  const start = process.cpuUsage()
  await inVirtualTime(async () => {
    const fetch = pacedFetch({
      fetch: (_, { method }) =>
        Promise.resolve(method === 'GET' ? Response.json(budget) : new Response()),
    })
    const send = (n: number) =>
      fetch(`${SERVICE}/channels/${n % channels}`, { method: 'POST', body: '{}', signal })
    for (let made = 0; made < CALLS; made += waiting) await Promise.all(range(waiting).map(send))
  })
  const { user, system } = process.cpuUsage(start)
  return (user + system) / CALLS
}

const median = (values: number[]) => values.sort((a, b) => a - b)[values.length >> 1] ?? NaN

for (const [work, channels] of [
  ['one channel', 1],
  ['a channel each', Infinity],
] as const) {
  const [longs, shorts]: [number[], number[]] = [[], []]
  for (let round = 0; round < ROUNDS; round++) {
    longs.push(await cost(10_000, channels))
    shorts.push(await cost(1000, channels))
  }
  const [long, short] = [median(longs), median(shorts)]
  console.log(
    `${work}: ${long.toFixed(1)} µs with 10,000 waiting, ${short.toFixed(1)} µs with 1,000, ` +
      `ratio ${(long / short).toFixed(2)}`,
  )
}
