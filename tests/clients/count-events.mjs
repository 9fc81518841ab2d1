// Reports how many events the PDS's firehose has, by writing one more and reading up to it.
import { randomUUID } from 'node:crypto'

const { url, accounts } = JSON.parse(process.env.PDS)
const [{ did, accessJwt }] = accounts
const text = randomUUID()

await fetch(`${url}/xrpc/com.atproto.repo.createRecord`, {
  method: 'POST',
  headers: { authorization: `Bearer ${accessJwt}`, 'content-type': 'application/json' },
  body: JSON.stringify({ repo: did, collection: 'com.example.marker', record: { text } }),
})

let events = 0
const socket = new WebSocket(`${url.replace('http', 'ws')}/xrpc/com.atproto.sync.subscribeRepos?cursor=0`)
socket.binaryType = 'arraybuffer'
socket.onmessage = ({ data }) => {
  events += 1
  if (Buffer.from(data).includes(text)) process.stdout.write(String(events), () => process.exit(0))
}
setTimeout(() => process.exit(1), 30_000)
