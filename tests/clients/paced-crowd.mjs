// Makes 400 writes at once through the npm package, with $CLIENT. One in four is a follow.
import { AtpAgent } from '@atproto/api'
import { Client } from '@atproto/lex'
import { pacedFetch } from 'didbot-pace'

const { SERVER: service, CLIENT, DID: did, PASSWORD: password, TOKEN } = process.env

let refusals = 0
const paced = pacedFetch({
  async fetch(url, init) {
    const response = await fetch(url, init)
    refusals += Number(response.status === 429)
    return response
  },
})

const agent = new AtpAgent({ service, fetch: paced })
await agent.login({ identifier: did, password })
const headers = { authorization: `Bearer ${TOKEN}` }
const client = new Client({ service, headers, fetch: paced })
const write = {
  api: (record) => agent.com.atproto.repo.createRecord({ repo: did, collection: record.$type, record }),
  lex: (record) => client.createRecord(record, undefined, { repo: /** @type {`did:plc:${string}`} */ (did) }),
}[CLIENT]

const createdAt = new Date().toISOString()
const follow = { $type: 'app.bsky.graph.follow', subject: did, createdAt }
const post = { $type: 'app.bsky.feed.post', text: 'hello', createdAt }
const work = [{ calls: 100, collection: follow.$type }, { calls: 300 }]
const estimateMs = await paced.estimate(service, work, { headers })

const start = performance.now()
const written = await Promise.all(Array.from({ length: 400 }, (_, n) => write(n % 4 ? post : follow)))
console.log(JSON.stringify({ written: written.length, refusals, estimateMs, ms: performance.now() - start }))
