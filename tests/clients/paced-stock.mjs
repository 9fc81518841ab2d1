// Asks a PDS with no meter for more than its hour allows, through the npm package.
import { AtpAgent } from '@atproto/api'
import { PaceError, pacedFetch } from 'didbot-pace'

const { SERVER: service, DID: repo, PASSWORD: password } = process.env
const collection = 'com.example.note'

let refusals = 0
const paced = pacedFetch({
  maxWaitMs: 600_000,
  async fetch(url, init) {
    const response = await fetch(url, init)
    refusals += Number(response.status === 429)
    return response
  },
})
const agent = new AtpAgent({ service, fetch: paced })
await agent.login({ identifier: repo, password })

/** How many of `count` writes pass. The others must fail for the wait until the hour ends. */
async function written(count, write) {
  const isLate = ({ cause }) => cause instanceof PaceError && cause.waitMs > 3_000_000
  const passes = () => write().then(Boolean, (error) => (isLate(error) ? false : Promise.reject(error)))
  return (await Promise.all(Array.from({ length: count }, passes))).filter(Boolean).length
}

const record = { $type: collection }
const writes = Array(200).fill({ $type: 'com.atproto.repo.applyWrites#create', collection, value: record })
const batches = await written(10, () => agent.com.atproto.repo.applyWrites({ repo, writes }))
const singles = await written(90, () => agent.com.atproto.repo.createRecord({ repo, collection, record }))
console.log(JSON.stringify({ batches, singles, refusals }))
