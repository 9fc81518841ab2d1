interface Entry {
  expiry: number
  amount: number
}

/** Amounts that each count until some moment. */
export class ExpiryLog {
  /** Earliest first. Amounts that expire together share an entry. */
  readonly #entries: Entry[] = []
  #total = 0

  /** The sum of the amounts, with those that `expire` has not removed yet. */
  get total(): number {
    return this.#total
  }

  get firstExpiry(): number {
    return this.#entries[0]?.expiry ?? 0
  }

  get lastExpiry(): number {
    return this.#entries.at(-1)?.expiry ?? 0
  }

  add(amount: number, expiry: number): void {
    const index = this.#entries.findLastIndex((entry) => entry.expiry <= expiry)
    const before = this.#entries[index]
    if (before?.expiry === expiry) before.amount += amount
    else this.#entries.splice(index + 1, 0, { expiry, amount })
    this.#total += amount
  }

  /** Takes back an amount that was added with this `expiry`, if it is still there. */
  remove(amount: number, expiry: number): void {
    this.#take(
      this.#entries.findLastIndex((entry) => entry.expiry === expiry),
      amount,
    )
  }

  /** Takes an amount from the earliest entry that is large enough, and says whether one was. */
  removeEarliest(amount: number): boolean {
    const index = this.#entries.findIndex((entry) => entry.amount >= amount)
    this.#take(index, amount)
    return index >= 0
  }

  /** Removes the entries that have expired by `now`, and returns them. */
  expire(now: number): Entry[] {
    const live = this.#entries.findIndex((entry) => entry.expiry > now)
    const expired = this.#entries.splice(0, live < 0 ? Infinity : live)
    for (const { amount } of expired) this.#total -= amount
    return expired
  }

  /** The sum of the amounts that expire after `moment`. */
  liveAt(moment: number): number {
    return this.#entries.reduce(
      (sum, { expiry, amount }) => sum + (expiry > moment ? amount : 0),
      0,
    )
  }

  /** The moment from which the sum is at most `most`. */
  atMostFrom(most: number): number {
    let excess = this.#total - most
    if (excess <= 0) return 0
    return this.#entries.find(({ amount }) => (excess -= amount) <= 0)?.expiry ?? 0
  }

  #take(index: number, amount: number): void {
    const entry = this.#entries[index]
    if (!entry) return
    this.#total -= Math.min(amount, entry.amount)
    entry.amount -= amount
    if (entry.amount <= 0) this.#entries.splice(index, 1)
  }
}
