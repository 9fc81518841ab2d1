/** The value of a JSON text, or `undefined` if it is not JSON. */
export function parseJson(text: string): unknown {
  try {
    return JSON.parse(text)
  } catch {
    return undefined
  }
}

/** An object's own member or an array's element, or `undefined`. */
export function member(value: unknown, key: string): unknown {
  const isFound = typeof value === 'object' && value !== null && Object.hasOwn(value, key)
  return isFound ? (value as Record<string, unknown>)[key] : undefined
}
