import { PaceError } from './error.ts'
import { readBytes } from './stream.ts'
import type { Token } from './tokens.ts'

/** A request as the app made it, in a form that can be priced and sent more than once. */
export class HeldRequest {
  readonly url: URL
  readonly method: string
  readonly headers: Headers
  token: Token | undefined
  readonly #init: RequestInit
  /** Holds the app's `Request`, whose signal Node stops aborting once it is collected. */
  readonly #signalOwner: { signal?: AbortSignal | null } | undefined
  /** A `Request` holds it until it is read, because Firefox has no `Request.body`. */
  #body: Uint8Array<ArrayBuffer> | Blob | ReadableStream<Uint8Array> | Request | null
  #reading: Promise<void> | undefined

  /** Throws what `fetch` would reject with, if the arguments make no request. */
  constructor(input: string | URL | Request, init: RequestInit | undefined) {
    const plain = init instanceof Request ? undefined : init
    // The signal is left out so that it gains no listener.
    const request = new Request(input, plain?.signal ? { ...plain, signal: null } : init)
    this.url = new URL(request.url)
    this.method = request.method
    this.headers = request.headers
    const hasRequest = input instanceof Request || init instanceof Request
    this.#init = { ...plain, ...(hasRequest && optionsOf(request)) }
    this.#signalOwner = init?.signal === undefined && input instanceof Request ? input : init

    const given = plain?.body
    const isIterable = given instanceof Object && Symbol.asyncIterator in given
    if (given instanceof Blob || given instanceof ReadableStream) this.#body = given
    else if (isIterable || request.body === null) this.#body = request.body
    else this.#body = this.isRead ? null : request
  }

  get signal(): AbortSignal | undefined {
    return this.#signalOwner?.signal ?? undefined
  }

  /** Whether it only reads, so that sending it twice does no harm. */
  get isRead(): boolean {
    return this.method === 'GET' || this.method === 'HEAD'
  }

  /** The length of its body, if that is known. */
  get size(): number | undefined {
    const body = this.#body ?? new Uint8Array()
    if (body instanceof Uint8Array) return body.length
    if (body instanceof Blob) return body.size
    const declared = this.headers.get('content-length') ?? ''
    return /^\d+$/.test(declared) ? Number(declared) : undefined
  }

  /** Its body, if that is in memory. */
  get text(): string | undefined {
    return this.#body instanceof Uint8Array ? new TextDecoder().decode(this.#body) : undefined
  }

  /** Whether its body is a stream, which can be sent only once. */
  get isStreamed(): boolean {
    return this.#body instanceof ReadableStream
  }

  /** Whether to `read` it first. A stream or a `Blob` is read only if its price needs that. */
  mustBeRead(isNeededForPrice: boolean): boolean {
    const body = this.#body
    return body instanceof Request || (isNeededForPrice && !!body && !(body instanceof Uint8Array))
  }

  /** Reads its body into memory. A stream throws as soon as it is over `most` bytes. */
  read(most: number): Promise<void> {
    const read = async (body: Blob | Request | ReadableStream<Uint8Array>) => {
      const bytes =
        body instanceof ReadableStream
          ? await readBytes(body, most, this.signal)
          : new Uint8Array(await body.arrayBuffer())
      if (!bytes) throw new PaceError('too-large', 'bytes', `the body is over ${most} bytes`)
      this.#body = bytes
    }
    const body = this.#body
    return !body || body instanceof Uint8Array ? Promise.resolve() : (this.#reading ??= read(body))
  }

  /** Puts the successor of an expired token in its place, and returns the token that it carries. */
  renewToken(): Token | undefined {
    this.token = this.token?.current()
    if (this.token) this.headers.set('authorization', this.token.header)
    return this.token
  }

  /** The second argument of `fetch`, to send it once it need not be read. */
  toInit(): RequestInit {
    const { method, headers, signal = null } = this
    const held = this.#body instanceof Request ? null : this.#body
    // Node 22 cannot follow a redirect with a `Uint8Array` as the body.
    const body = held instanceof Uint8Array ? new Blob([held]) : held
    return { ...this.#init, method, headers: new Headers(headers), body, signal }
  }
}

function optionsOf(request: Request): RequestInit {
  const { cache, credentials, integrity, keepalive, mode, redirect, referrer, referrerPolicy } =
    request
  return { cache, credentials, integrity, keepalive, mode, redirect, referrer, referrerPolicy }
}
