// Runs in a page of another origin than the PDS's, and posts what it saw to /result.
import { keepNewest, pacedFetch } from 'didbot-pace'

const { server, repo, token } = Object.fromEntries(new URLSearchParams(location.search))
const collection = 'com.example.note'
const statuses = []

// The margin is for a browser that is still starting.
const paced = pacedFetch({
  marginMs: 1000,
  async fetch(url, init) {
    const response = await fetch(url, init)
    if (init.method === 'POST') statuses.push(response.status)
    return response
  },
})

function put(rkey, text, marks = {}) {
  const request = new Request(`${server}/xrpc/com.atproto.repo.putRecord`, {
    method: 'POST',
    headers: { authorization: `Bearer ${token}`, 'content-type': 'application/json', ...marks },
    body: JSON.stringify({ repo, collection, rkey, record: { $type: collection, text } }),
  })
  return paced(request)
}

async function run() {
  const notes = Array.from({ length: 8 }, (_, n) => put(`note${n}`, 'hello'))
  const cards = Array.from({ length: 50 }, (_, n) => put('card', `${n + 1}`, keepNewest('card')))
  const answers = await Promise.all([...notes, ...cards])
  const query = new URLSearchParams({ repo, collection, rkey: 'card' })
  const card = await (await paced(`${server}/xrpc/com.atproto.repo.getRecord?${query}`)).json()
  return { answered: answers.filter(({ ok }) => ok).length, statuses, card: card.value.text }
}

await fetch('/result', { method: 'POST', body: JSON.stringify(await run().catch(String)) })
