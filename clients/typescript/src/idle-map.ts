/** A map that drops its idle values whenever it has doubled, which costs O(1) for each `set`. */
export class IdleMap<V> extends Map<string, V> {
  readonly #isIdle: (value: V) => boolean
  #sweepAt = 0

  constructor(isIdle: (value: V) => boolean) {
    super()
    this.#isIdle = isIdle
  }

  override set(key: string, value: V): this {
    if (this.size >= this.#sweepAt) this.sweep()
    return super.set(key, value)
  }

  sweep(): void {
    for (const [key, value] of this) if (this.#isIdle(value)) this.delete(key)
    this.#sweepAt = Math.max(64, 2 * this.size)
  }
}
