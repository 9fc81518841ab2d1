/** How long the pacer may keep the event loop from its sockets. */
const SLICE = 5

/**
 * Cuts a burst of work into slices of time.
 *
 * A request is charged when it is passed to `fetch`, but leaves only when the event loop turns.
 * Starting hundreds in one turn would make the first ones later than the margin allows.
 */
export class TimeSlice {
  #startedAt = 0
  #nextTurn: Promise<void> | undefined

  /** Gives the next turn of the event loop to wait for, if this one's slice is used up. */
  pause(): Promise<void> | undefined {
    if (this.#nextTurn)
      return performance.now() - this.#startedAt > SLICE ? this.#nextTurn : undefined
    this.#startedAt = performance.now()
    this.#nextTurn = new Promise((resolve) => {
      setTimeout(() => {
        this.#nextTurn = undefined
        resolve()
      })
    })
    return undefined
  }
}
