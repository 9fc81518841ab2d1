// A route's path pattern, in axum's syntax: `/files/{name}`, `/img/{id}.png` or `/{*rest}`.

/** What a pattern has between two slashes. A literal has only a prefix. */
interface Segment {
  prefix: string
  name: string | undefined
  /** Whether the parameter takes all of the path that is left, slashes too. */
  isRest: boolean
  suffix: string
}

const SEGMENT = /^((?:[^{}]|\{\{|\}\})*)(?:\{(\*?)([^{}*]+)\}((?:[^{}]|\{\{|\}\})*))?$/

/** The UTF-8 of `text`, as a character for each byte. A decoded path need not be UTF-8. */
export function toBytes(text: string): string {
  if (!/[\u0080-\uffff]/.test(text)) return text
  return Array.from(new TextEncoder().encode(text), (byte) => String.fromCharCode(byte)).join('')
}

function decode(text: string): string {
  const byte = (escape: string) => String.fromCharCode(parseInt(escape.slice(1), 16))
  return toBytes(text).replace(/%[0-9a-f]{2}/gi, byte)
}

/** The form in which a lenient server compares segments. */
function fold(text: string): string {
  return decode(text).replace(/[A-Z]+/g, (letters) => letters.toLowerCase())
}

function trimmed(path: string): string[] {
  return path.replace(/\/$/, '').split('/')
}

/** A path's segments as a lenient server compares them, from the empty one before its first slash. */
export function folded(path: string): string[] {
  return trimmed(path).map(fold)
}

function parse(text: string): Segment {
  const [whole, prefix = '', star, name, suffix = ''] = SEGMENT.exec(text) ?? []
  if (whole === undefined) throw new TypeError('not a path pattern')
  const unescape = (literal: string) => literal.replace(/([{}])\1/g, '$1')
  return { prefix: unescape(prefix), name, isRest: star === '*', suffix: unescape(suffix) }
}

function matches(pattern: Segment[], segments: string[], isExact: boolean): boolean {
  const fits = ({ prefix, name, isRest, suffix }: Segment, index: number) => {
    const segment = segments[index]
    if (name === undefined || segment === undefined) return segment === prefix
    // axum lets a parameter be empty only if a slash comes right after it.
    const mayBeEmpty =
      suffix === '' && (index + 1 < segments.length || (!isExact && prefix === '' && !isRest))
    const length = segment.length - prefix.length - suffix.length
    return segment.startsWith(prefix) && segment.endsWith(suffix) && length >= (mayBeEmpty ? 0 : 1)
  }
  return (pattern.length === segments.length || !!pattern.at(-1)?.isRest) && pattern.every(fits)
}

export class Pattern {
  readonly #exact: Segment[]
  readonly #lenient: Segment[]

  constructor(text: string) {
    this.#exact = text.split('/').map(parse)
    this.#lenient = trimmed(text)
      .map(parse)
      .map((part) => ({ ...part, prefix: fold(part.prefix), suffix: fold(part.suffix) }))
  }

  /** Whether its last segment but one is the literal `xrpc`. */
  get isXrpc(): boolean {
    const segment = this.#lenient.at(-2)
    return segment?.prefix === 'xrpc' && segment.name === undefined
  }

  matchesExactly(segments: string[]): boolean {
    return matches(this.#exact, segments, true)
  }

  /** Takes the segments that `folded` gives. */
  matchesLeniently(segments: string[]): boolean {
    return matches(this.#lenient, segments, false)
  }

  /** The percent-decoded value of each parameter, in a path that matches. */
  scopes(path: string): Map<string, string> {
    const scopes = new Map<string, string>()
    for (const [index, { prefix, name, isRest, suffix }] of this.#exact.entries()) {
      if (name === undefined) continue
      const text = decode(
        path
          .split('/')
          .slice(index, isRest ? undefined : index + 1)
          .join('/'),
      )
      scopes.set(name, text.slice(decode(prefix).length, text.length - decode(suffix).length))
    }
    return scopes
  }

  /** Sorts patterns in the order in which axum tries them. */
  compare(other: Pattern): number {
    for (const [index, ours] of this.#exact.entries()) {
      const theirs = other.#exact[index]
      if (!theirs) break
      const order =
        Number(ours.name !== undefined) - Number(theirs.name !== undefined) ||
        theirs.prefix.length - ours.prefix.length ||
        Number(ours.isRest) - Number(theirs.isRest) ||
        theirs.suffix.length - ours.suffix.length
      if (order !== 0) return order
    }
    return other.#exact.length - this.#exact.length
  }
}
