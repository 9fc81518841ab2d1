"""How much room a limit has, from one answer onwards."""

import math
from dataclasses import dataclass, replace

from ._headers import Told
from ._request import Profile

# The sizes and periods of a stock PDS's limits on records.
_PDS_POLICIES = ((5_000, 3_600), (35_000, 86_400))


@dataclass(frozen=True)
class Quota:
    """A bucket that refills at `rate`, or a window that is whole again at `reset_at`."""

    told_at: float
    size: float
    level: float
    period: float
    rate: float = 0
    reset_at: float = math.inf
    name: str | None = None
    unit: str | None = None
    """`ops`, `bytes` or `points` for a limit of the whole account. Others count requests."""
    told_size: int = 0
    """A limit of bytes is told in requests of this size."""
    is_guess: bool = False

    def cost(self, request: Profile) -> float:
        match self.unit:
            case "ops":
                return min(request.ops, self.size)
            case "points":
                return min(request.points, self.size)
            case "bytes" if self.told_size:
                return min(request.size / self.told_size, self.size)
        return min(1, self.size)

    def level_at(self, now: float) -> float:
        if now >= self.reset_at:
            return self.size
        return min(self.level + self.rate * (now - self.told_at), self.size)

    def is_full(self, now: float) -> bool:
        return self.level_at(now) >= self.size

    def room_at(self, amount: float) -> float:
        """The time from which `amount` fits."""
        if amount > self.size:
            return math.inf
        if amount <= self.level:
            return self.told_at
        return self.told_at + (amount - self.level) / self.rate if self.rate else self.reset_at

    def widened(self, now: float) -> "Quota":
        """After a success that tells no figures, one more request may be in flight."""
        size = self.size + 1 if self.is_guess else 2
        return Quota(now, size, size, min(self.period, 1), is_guess=True)


def after_answer(told: Told, request: Profile, now: float) -> Quota | None:
    reset = told.period if told.reset is None else told.reset
    if told.remaining is None or reset is None:
        return None
    quota = _spent(told, request, now, reset)
    level = told.remaining
    if quota.unit in ("ops", "bytes"):
        # Remaining is 0 once a request like this one does not fit. A smaller one still may.
        level = max(level, quota.size - quota.rate * reset if quota.rate else 0)
    return replace(quota, level=level)


def after_refusal(told: Told, request: Profile, now: float, wait: float) -> Quota:
    quota = _spent(told, request, now, wait)
    return replace(quota, level=quota.cost(request) - quota.rate * wait) if quota.rate else quota


def _spent(told: Told, request: Profile, now: float, reset: float) -> Quota:
    size = max(told.size or 0, told.remaining or 0, 1)
    unit = told.name if told.name in ("ops", "bytes") else None
    if request.points and not told.name and (told.size, told.period) in _PDS_POLICIES:
        unit = "points"
    # A meter's limits free up bit by bit, and their reset is when all is free.
    rate = size / told.period if told.name and told.period else 0
    return Quota(
        told_at=now,
        size=size,
        level=0,
        period=told.period or reset,
        rate=rate,
        reset_at=math.inf if rate else now + reset,
        name=told.name,
        unit=unit,
        told_size=request.size,
        is_guess=not told.size,
    )
