// Asks a PDS with no meter for more than its hour allows, through the npm package.
import { AtpAgent } from '@atproto/api'
import { PaceError, pacedFetch } from 'didbot-pace'

const { SERVER: service, DID: repo, PASSWORD: password } = process.env
const collection = 'com.example.note'

let refusals = 0
const paced = pacedFetch({
  maxWaitMs: 60_000,
  async fetch(url, init) {
    const response = await fetch(url, init)
    refusals += Number(response.status === 429)
    return response
  },
})
const agent = new AtpAgent({ service, fetch: paced })
await agent.login({ identifier: repo, password })

/** How many of `count` writes pass. The others must fail for the wait until their window ends. */
async function written(count, write) {
  const isLate = ({ cause }) => cause instanceof PaceError && cause.waitMs > 200_000
  const passes = () => write().then(Boolean, (error) => (isLate(error) ? false : Promise.reject(error)))
  return (await Promise.all(Array.from({ length: count }, passes))).filter(Boolean).length
}

const record = { $type: collection }
const writes = Array(200).fill({ $type: 'com.atproto.repo.applyWrites#create', collection, value: record })
const batch = () => agent.com.atproto.repo.applyWrites({ repo, writes })
// On a busy machine, the first answer may take longer than the pacer waits for it.
const batches = (await written(1, batch)) + (await written(9, batch))
const singles = await written(90, () => agent.com.atproto.repo.createRecord({ repo, collection, record }))

// Each of these spends its own limit, and must hold back nothing else.
const { handle } = agent.session
let [handles, guesses] = [0, 0]
while (await written(1, () => agent.com.atproto.identity.updateHandle({ handle }))) handles++
await agent.com.atproto.server.getSession()
await agent.sessionManager.refreshSession()
const { server } = new AtpAgent({ service, fetch: paced }).com.atproto
const guess = () => server.createSession({ identifier: 'nobody.test', password })
const isRejected = (error) => error.status === 401 || Promise.reject(error)
while (await written(1, () => guess().catch(isRejected))) guesses++
await server.createSession({ identifier: repo, password })
console.log(JSON.stringify({ batches, singles, handles, guesses, refusals }))
