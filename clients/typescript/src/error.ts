/**
 * A request that the pacer will not send. It is larger than one of its limits, or that limit is
 * closed, or its wait is longer than `maxWaitMs`. It has written nothing.
 */
export class PaceError extends Error {
  override readonly name = 'PaceError'
  readonly code: 'too-large' | 'closed' | 'wait-too-long'
  /**
   * The limit that stands in the way: `ops`, `bytes`, `calls`, `in_flight`, or the name of a bucket
   * or window. It is `RateLimit` for a limit that is known only from response headers.
   */
  readonly limit: string
  /** How much longer the request would have had to wait, if that is known. */
  readonly waitMs: number | undefined

  constructor(code: PaceError['code'], limit: string, message: string, waitMs?: number) {
    super(message)
    this.code = code
    this.limit = limit
    this.waitMs = waitMs
  }
}
