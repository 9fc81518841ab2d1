"""Reads what an answer says about a rate limit. A value that makes no sense counts as absent."""

import math
import re
import time
from dataclasses import dataclass
from email.utils import mktime_tz, parsedate_tz

import httpx


@dataclass(frozen=True)
class Told:
    """One limit, as an answer tells it. Times are in seconds from that answer."""

    name: str | None = None
    """Only a write meter names its limit."""
    size: float | None = None
    period: float | None = None
    remaining: float | None = None
    reset: float | None = None
    retry_after: float | None = None


def read(headers: httpx.Headers) -> Told | None:
    """Gives None for an answer from a cache, whose figures are of another time or caller."""
    if _number(headers.get("age")):
        return None

    def field(name: str) -> str:
        return str(headers.get(f"ratelimit-{name}") or headers.get(f"x-ratelimit-{name}", ""))

    now = _date(headers.get("date", "")) or time.time()  # Our own clock may be off.
    label, draft = _tightest(headers.get("ratelimit", ""))
    size = _number(draft.get("limit") or re.split("[,;]", field("limit"))[0])
    period = None
    for policy, figures in _items(field("policy")):
        if policy == label or (size and _number(policy) == size):
            size, period = size or _number(figures.get("q")), _number(figures.get("w"))

    reset = _seconds_until(draft.get("t") or field("reset"), now)
    if reset and period:
        reset = min(reset, period)
    millis = _number(headers.get("retry-after-ms"))
    retry_after = millis / 1000 if millis else _seconds_until(headers.get("retry-after", ""), now)
    remaining = _number(draft.get("r") or field("remaining"))
    return Told(headers.get("ratelimit-name"), size, period, remaining, reset, retry_after)


def _tightest(field: str) -> tuple[str | None, dict[str, str]]:
    """The label and figures of the limit with the least left, in the IETF's `RateLimit` field."""
    if "remaining=" in field:  # Draft 7 has one limit, with no label.
        figures = dict(re.findall(r"(\w+)=([^\s,;]+)", field))
        return None, {**figures, "r": figures.get("remaining", ""), "t": figures.get("reset", "")}
    # Draft 12 renames `r` and `t`.
    items = [(k, {"r": v.get("a", ""), "t": v.get("w", ""), **v}) for k, v in _items(field)]
    return min(
        (item for item in items if _number(item[1].get("r")) is not None),
        key=lambda item: (_number(item[1]["r"]), -(_number(item[1].get("t")) or 0)),
        default=(None, {}),
    )


def _items(field: str) -> list[tuple[str, dict[str, str]]]:
    """Splits a list such as `"hour";q=100;w=3600, "day";q=500;w=86400`."""
    items = re.findall(r'("[^"]*"|[^\s,;]+)([^,]*)', field)
    return [(label, dict(re.findall(r";\s*(\w+)=([^\s;]+)", rest))) for label, rest in items]


def _seconds_until(text: str, now: float) -> float | None:
    """Takes seconds from now, Unix seconds, Unix milliseconds or a date."""
    number = _number(text)
    if number is None:
        date = _date(text)
        return None if date is None else max(date - now, 0)
    if number < 1e9:
        return number
    # A PDS rounds Unix seconds down.
    return max((number + 1 if number < 1e12 else number / 1000) - now, 0)


def _number(text: str | None) -> float | None:
    try:
        number = float(text or "")
    except ValueError:
        return None
    return number if 0 <= number < math.inf else None


def _date(text: str) -> float | None:
    try:
        parts = parsedate_tz(text)
        return mktime_tz(parts) if parts else None
    except (ValueError, OverflowError):
        return None
