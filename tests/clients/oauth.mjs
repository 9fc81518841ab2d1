// A whole OAuth flow through the proxy, as a client and its user's browser make it; then writes.
import assert from 'node:assert/strict'
import { createHash, randomUUID } from 'node:crypto'
import { once } from 'node:events'
import http from 'node:http'
import { text } from 'node:stream/consumers'
import { SignJWT, exportJWK, generateKeyPair } from 'jose'

const { publicUrl, accounts } = JSON.parse(process.env.PDS)
const [{ did, handle, password, accessJwt }] = accounts
const scope = 'atproto transition:generic'
const redirect_uri = `http://127.0.0.1/${process.env.APP ?? 'callback'}`
// A client on loopback is named by its own settings, so another redirect makes another app.
const client_id = `http://localhost?${new URLSearchParams({ redirect_uri, scope })}`

const sha256 = (data) => createHash('sha256').update(data).digest('base64url')
const { privateKey, publicKey } = await generateKeyPair('ES256')
const jwk = await exportJWK(publicKey)
let nonce

/** Posts with a DPoP proof, and once more if the server asks for a nonce. */
async function post(path, body, token = undefined, answers = []) {
  const htu = publicUrl + path
  const dpop = await new SignJWT({ htm: 'POST', htu, nonce, jti: randomUUID(), ath: token && sha256(token) })
    .setProtectedHeader({ typ: 'dpop+jwt', alg: 'ES256', jwk })
    .setIssuedAt()
    .sign(privateKey)
  const headers = token ? { dpop, authorization: `DPoP ${token}`, 'content-type': 'application/json' } : { dpop }
  const response = await fetch(htu, { method: 'POST', headers, body })
  const json = await response.json()
  nonce = response.headers.get('dpop-nonce') ?? nonce
  answers.push(`${response.status} ${json.error ?? ''}`.trim())
  return json.error === 'use_dpop_nonce' && answers.length === 1 ? post(path, body, token, answers) : json
}

const cookies = new Map()

/** Not `fetch`, which keeps the Sec-Fetch headers for itself. */
async function browse(url, headers, json = undefined) {
  const cookie = [...cookies].map((pair) => pair.join('=')).join('; ')
  const request = http.request(url, {
    method: json ? 'POST' : 'GET',
    headers: { cookie, 'user-agent': 'test', ...headers },
  })
  const [response] = await once(request.end(json && JSON.stringify(json)), 'response')
  for (const line of response.headers['set-cookie'] ?? []) {
    const [, name, value] = line.match(/^([^=]*)=([^;]*)/)
    cookies.set(name, value)
  }
  const body = await text(response)
  assert.equal(response.statusCode, 200, body)
  return body
}

async function authorize() {
  const code_verifier = randomUUID() + randomUUID()
  const challenge = { code_challenge: sha256(code_verifier), code_challenge_method: 'S256' }
  const { request_uri } = await post(
    '/oauth/par',
    new URLSearchParams({ client_id, redirect_uri, scope, response_type: 'code', state: 's', ...challenge }),
  )

  const page = `${publicUrl}/oauth/authorize?${new URLSearchParams({ client_id, request_uri })}`
  await browse(page, { 'sec-fetch-site': 'none', 'sec-fetch-mode': 'navigate', 'sec-fetch-dest': 'document' })
  const submit = (endpoint, json) =>
    browse(
      `${publicUrl}/@atproto/oauth-provider/~api/${endpoint}`,
      {
        'sec-fetch-site': 'same-origin',
        'sec-fetch-mode': 'same-origin',
        origin: publicUrl,
        referer: page,
        'x-csrf-token': cookies.get('csrf-token'),
        'content-type': 'application/json',
      },
      json,
    )
  await submit('sign-in', { locale: 'en', username: handle, password, remember: true })
  const code = new URL(JSON.parse(await submit('consent', { did })).url).searchParams.get('code')

  const grant = { grant_type: 'authorization_code', client_id, redirect_uri, code, code_verifier }
  return (await post('/oauth/token', new URLSearchParams(grant))).access_token
}

async function opsLeft() {
  const headers = { authorization: `Bearer ${accessJwt}` }
  return (await (await fetch(`${publicUrl}/xrpc/_budget`, { headers })).json()).ops.remaining
}

async function write(token) {
  const [before, answers] = [await opsLeft(), []]
  const body = JSON.stringify({ repo: did, collection: 'com.example.note', record: { text: 'hello' } })
  await post('/xrpc/com.atproto.repo.createRecord', body, token, answers)
  return { answers, opsSpent: before - (await opsLeft()) }
}

const token = await authorize()
nonce = undefined
const nonceRound = await write(token)
await post('/oauth/revoke', new URLSearchParams({ client_id, token }))
console.log(JSON.stringify({ nonceRound, revoked: await write(token) }))
