/** A set whose first member has the lowest id: a binary heap, from which any member can be deleted. */
export class Heap<T extends { id: number }> {
  readonly #items: T[] = []
  readonly #indexes = new Map<T, number>()

  get first(): T | undefined {
    return this.#items[0]
  }

  add(item: T): void {
    this.#place(item, this.#items.length)
  }

  delete(item: T): void {
    const index = this.#indexes.get(item)
    if (index === undefined) return
    this.#indexes.delete(item)
    const last = this.#items.pop()
    if (last && last !== item) this.#place(last, index)
  }

  /** Puts `item` into the gap at `index`, having moved the gap up or down to where it belongs. */
  #place(item: T, index: number): void {
    const items = this.#items
    const idAt = (at: number) => items[at]?.id ?? Infinity
    for (;;) {
      const [parent, left] = [(index - 1) >> 1, 2 * index + 1]
      const child = idAt(left + 1) < idAt(left) ? left + 1 : left
      const goesUp = index > 0 && item.id < idAt(parent)
      const next = goesUp ? parent : child
      const moved = goesUp || idAt(child) < item.id ? items[next] : undefined
      items[index] = moved ?? item
      this.#indexes.set(moved ?? item, index)
      if (!moved) return
      index = next
    }
  }
}
