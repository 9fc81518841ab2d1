// Which calls wait for which counters.
//
// Calls that have been blocked by the same set of counters share a queue. Only the queue's head is
// listed at a counter. The others need that counter too, so they sleep behind the head. When two
// busy counters block by turns, one head moves between them and not every call.

import { Heap } from './heap.ts'

/** Someone who asks for a call to be sent. One who asked earlier has a lower id. */
export interface Caller {
  readonly id: number
  /** Has it ask again soon. */
  wake(): void
}

interface Queue {
  callers: Heap<Caller>
  /** The counters at which its head is listed. */
  waitsAt: string[]
}

export class Queues {
  readonly #queues = new Map<string, Queue>()
  readonly #heads = new Map<string, Heap<Caller>>()
  /** The counters whose earliest head must be woken. */
  readonly #changed = new Set<string>()

  /** The earliest caller that waits at a counter. */
  first(key: string): Caller | undefined {
    return this.#heads.get(key)?.first
  }

  /** Adds a caller to a queue. If it becomes the head, it is listed at the counters `waitsAt`. */
  add(caller: Caller, name: string, waitsAt: string[]): void {
    const queue = this.#queues.get(name) ?? { callers: new Heap(), waitsAt }
    this.#queues.set(name, queue)
    const head = queue.callers.first
    queue.callers.add(caller)
    if (head && head.id < caller.id) return
    if (head) this.#unlist(head, queue.waitsAt)
    queue.waitsAt = waitsAt
    this.#list(caller, waitsAt)
  }

  /** Removes a caller from its queue. If it was the head, the next is listed in its place. */
  delete(caller: Caller, name: string): void {
    const queue = this.#queues.get(name)
    if (!queue) return
    const wasHead = queue.callers.first === caller
    queue.callers.delete(caller)
    if (!wasHead) return
    this.#unlist(caller, queue.waitsAt)
    const next = queue.callers.first
    if (next) this.#list(next, queue.waitsAt)
    else this.#queues.delete(name)
  }

  /** Notes that a counter has changed, so that the first caller at it checks it again. */
  markChanged(key: string): void {
    this.#changed.add(key)
  }

  markAllChanged(): void {
    for (const key of this.#heads.keys()) this.#changed.add(key)
  }

  /** Wakes the first caller at each counter that has changed, but for the one that is asking. */
  wake(asking?: Caller): void {
    for (const key of this.#changed) {
      const first = this.first(key)
      if (first !== asking) first?.wake()
    }
    this.#changed.clear()
  }

  #list(head: Caller, counters: string[]): void {
    for (const key of counters) {
      const heads = this.#heads.get(key) ?? new Heap()
      this.#heads.set(key, heads)
      heads.add(head)
    }
  }

  #unlist(head: Caller, counters: string[]): void {
    for (const key of counters) {
      const heads = this.#heads.get(key)
      if (heads?.first === head) this.#changed.add(key)
      heads?.delete(head)
      if (!heads?.first) this.#heads.delete(key)
    }
  }
}
