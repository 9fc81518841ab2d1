import { onAbort } from './abort.ts'

/** Reads a stream to its end. Gives `undefined` as soon as it has more than `most` bytes. */
export async function readBytes(
  stream: ReadableStream<Uint8Array>,
  most: number,
  signal?: AbortSignal,
): Promise<Uint8Array<ArrayBuffer> | undefined> {
  const reader = stream.getReader()
  const cancel = () => void reader.cancel(signal?.reason).catch(() => undefined)
  const stop = onAbort(signal, cancel)
  const chunks: Uint8Array[] = []
  let size = 0
  try {
    for (let read; size <= most && !(read = await reader.read()).done;) {
      if (!ArrayBuffer.isView(read.value)) throw new TypeError('a body must be a stream of bytes')
      chunks.push(read.value)
      size += read.value.byteLength
    }
  } finally {
    stop()
  }
  signal?.throwIfAborted()
  if (size > most) {
    cancel()
    return undefined
  }

  const bytes = new Uint8Array(size)
  let offset = 0
  for (const chunk of chunks) {
    bytes.set(chunk, offset)
    offset += chunk.byteLength
  }
  return bytes
}

/** Frees the connection of a response that nobody will read. */
export function discard(response: Response): void {
  response.body?.cancel().catch(() => undefined)
}
