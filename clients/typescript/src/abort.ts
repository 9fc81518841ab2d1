const listeners = new WeakMap<AbortSignal, Set<() => void>>()

/**
 * Calls `listener` when `signal` is aborted, until the returned function is called.
 *
 * Thousands of waiting requests may share a signal. Node takes O(n) to add a signal's nth listener,
 * and warns of the eleventh, so they share one.
 */
export function onAbort(signal: AbortSignal | undefined, listener: () => void): () => void {
  if (!signal) return () => undefined
  const set = listeners.get(signal) ?? new Set()
  if (!listeners.has(signal)) {
    listeners.set(signal, set)
    signal.addEventListener('abort', notify, { once: true })
  }
  set.add(listener)
  return () => {
    if (!set.delete(listener) || set.size > 0) return
    listeners.delete(signal)
    signal.removeEventListener('abort', notify)
  }
}

function notify(this: AbortSignal): void {
  for (const listener of listeners.get(this) ?? []) listener()
}

/** Settles as `work` does, or rejects as soon as `signal` is aborted. */
export function abortable<T>(signal: AbortSignal | undefined, work: Promise<T>): Promise<T> {
  if (!signal) return work
  return new Promise((resolve, reject) => {
    const stop = onAbort(signal, () => reject(signal.reason as Error))
    work.then(resolve, reject).finally(stop)
  })
}
