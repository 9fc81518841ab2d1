// Tells accounts apart by their credentials, and follows a token that is refreshed.

import { member, parseJson } from './json.ts'
import { DAY, MINUTE, SECOND } from './time.ts'

const CREDENTIALS = ['authorization', 'x-api-key', 'api-key', 'cookie']
/** The claims in which a refreshed token differs from the one before. */
const RENEWED_CLAIMS = ['exp', 'iat', 'jti', 'nbf']
/** A token counts as expired this long before its time, because our clock may be behind. */
const CLOCK_TOLERANCE = 5 * MINUTE

/** The claims of the JWT in an `Authorization` header. Its signature is for the server to check. */
function claimsOf(authorization: string): unknown {
  const payload = /^\S+ +[\w-]+\.([\w-]+)\.[\w-]*$/.exec(authorization)?.[1]
  if (!payload || payload.length % 4 === 1) return undefined
  return parseJson(atob(payload.replaceAll('-', '+').replaceAll('_', '/')))
}

export function hasCredentials(headers: Headers): boolean {
  return CREDENTIALS.some((name) => headers.has(name))
}

/** A cookie does not count, since a login often has one already. */
export function isSignedIn(headers: Headers): boolean {
  return CREDENTIALS.some((name) => name !== 'cookie' && headers.has(name))
}

export function accountOf(_url: URL, headers: Headers): string {
  const claims = claimsOf(headers.get('authorization') ?? '')
  // A service token names its account as the issuer.
  const issuer = member(claims, 'iss')
  const isDid = typeof issuer === 'string' && issuer.startsWith('did:')
  const subject = member(claims, 'sub') ?? (isDid ? issuer : undefined)
  return JSON.stringify(subject ?? CREDENTIALS.map((name) => headers.get(name)))
}

/** A bearer token that requests carry. */
export class Token {
  readonly header: string
  readonly expiresAt: number
  /** Whether the server has accepted a write with it. */
  isAccepted = false
  successor: Token | undefined

  constructor(header: string, expiresAt: number) {
    this.header = header
    this.expiresAt = expiresAt
  }

  /** The token to send in its place. A forged one is never accepted, so it gains nothing here. */
  current(): Token {
    const isExpired = this.expiresAt - CLOCK_TOLERANCE <= Date.now()
    return isExpired && this.isAccepted && this.successor ? this.successor.current() : this
  }
}

/** One account's latest token for each set of claims. */
export class Tokens {
  readonly #latest = new Map<string, Token>()

  /** Notes a new request's token. One that was already replaced gets no successor. */
  note(headers: Headers): Token | undefined {
    const header = headers.get('authorization') ?? ''
    const claims = /^bearer /i.test(header) ? claimsOf(header) : undefined
    const expiry = member(claims, 'exp')
    if (typeof expiry !== 'number') return undefined
    const grant = JSON.stringify(
      Object.entries(claims as object).filter(([name]) => !RENEWED_CLAIMS.includes(name)),
    )
    const latest = this.#latest.get(grant)
    if (latest?.header === header) return latest

    const token = new Token(header, expiry * SECOND)
    if (latest && token.expiresAt < latest.expiresAt) return token
    if (latest) latest.successor = token
    for (const [other, { expiresAt }] of this.#latest) {
      if (expiresAt + DAY < Date.now()) this.#latest.delete(other)
    }
    this.#latest.set(grant, token)
    return token
  }
}
