// Every span and moment is in milliseconds. Moments are read from `performance.now()`.

export const SECOND = 1000
export const MINUTE = 60 * SECOND
export const HOUR = 60 * MINUTE
export const DAY = 24 * HOUR
export const YEAR = 366 * DAY

/** `setTimeout` fires at once if it is given more than this. */
const MAX_TIMEOUT = 2 ** 31 - 1

/** Settles as `promise` does, or gives `undefined` after `span`, or after 24 days at most. */
export async function within<T>(span: number, promise: Promise<T>): Promise<T | undefined> {
  if (span === Infinity) return promise
  let timer: ReturnType<typeof setTimeout> | undefined
  const timeout = new Promise<undefined>((resolve) => {
    timer = setTimeout(
      () => resolve(undefined),
      Math.min(Math.max(0, Math.ceil(span)), MAX_TIMEOUT),
    )
  })
  try {
    return await Promise.race([promise, timeout])
  } finally {
    clearTimeout(timer)
  }
}
