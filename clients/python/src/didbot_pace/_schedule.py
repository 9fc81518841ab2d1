"""Decides when each request goes. It does no I/O and is handed the time."""

import bisect
import itertools
import logging
import math
import random
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import httpx

from . import _headers
from ._quota import Quota, after_answer, after_refusal
from ._request import Profile, profile

_log = logging.getLogger("didbot_pace")

_LONG_WAIT = 30
_MAX_RESENDS = 8
# An unanswered request takes up room for this long at most.
_IN_FLIGHT = 30
# A meter's operator can lift a limit at any time, and its refusals cost nothing. So a request is
# tried this often, for as long as its wait has more than _RECHECK_WAITS_OVER to go.
_RECHECK = 60
_RECHECK_WAITS_OVER = 300
# A DPoP proof expires after about three minutes.
_MAX_PROOF_WAIT = 60


@dataclass(eq=False)
class _Limit:
    quota: Quota
    sent_at: float = -math.inf


@dataclass(eq=False)
class _Lane:
    """One account's requests to one route, and the limit that they were last told of."""

    limit: _Limit | None = None
    has_ids: bool = False
    waiting: list["Call"] = field(default_factory=list)  # in the order of their numbers

    def is_worth_keeping(self, now: float) -> bool:
        """The lane of its pattern keeps a limit of the whole account."""
        if not self.limit or (self.has_ids and self.limit.quota.unit):
            return False
        return not self.limit.quota.is_full(now)


@dataclass(eq=False)
class Call:
    number: int
    title: str
    request: Profile
    lane: _Lane
    deadline: float
    wake: Callable[[], None] = lambda: None
    sent_at: float = -math.inf
    refusals: int = 0
    is_logged: bool = False


class Schedule:
    def __init__(self, max_wait: float) -> None:
        self._max_wait = max_wait
        self._lock = threading.Lock()
        self._numbers = itertools.count()
        self._queued: set[_Lane] = set()
        self._sent: set[Call] = set()
        self._lanes: dict[Hashable, _Lane] = {}
        self._sweep_at = 0
        self._account_limits = weakref.WeakValueDictionary[Hashable, _Limit]()

    @contextmanager
    def enter(self, request: httpx.Request, now: float) -> Iterator[Call]:
        """Gives the request its place in the order, until it is answered, fails or is cancelled."""
        traits = profile(request)
        title = f"{request.method} {request.url.host}{request.url.raw_path.decode().split('?')[0]}"
        max_wait = min(self._max_wait, _MAX_PROOF_WAIT if "dpop" in request.headers else math.inf)
        with self._lock:
            self._sweep(now)
            key = (traits.account, traits.route)
            lane = self._lanes.setdefault(key, _Lane(has_ids=traits.route != traits.pattern))
            if not lane.limit and (alike := self._lanes.get((traits.account, traits.pattern))):
                lane.limit = alike.limit
            call = Call(next(self._numbers), title, traits, lane, now + max_wait)
            self._enqueue(call)
        try:
            yield call
        finally:
            with self._lock:
                if call in self._sent:
                    self._sent.remove(call)
                else:
                    self._dequeue(call)
                self._wake_first()

    def poll(self, call: Call, now: float, wake: Callable[[], None]) -> float:
        """Gives 0 if the call must be sent now. Else poll again after that time, or on `wake`."""
        with self._lock:
            call.wake = wake
            limit = call.lane.limit
            poll_at, room_at = self._turn(call, limit, now) if limit else (now, now)
            if poll_at <= now:
                self._dequeue(call)
                self._sent.add(call)
                call.sent_at = now
                if limit:
                    limit.sent_at = now
                self._wake_first()
                return 0
        if limit and room_at - now >= _LONG_WAIT and not call.is_logged:
            call.is_logged = True
            name = f"the limit {limit.quota.name!r}" if limit.quota.name else "a rate limit"
            _log.warning("%s waits %.0f s for %s", call.title, room_at - now, name)
        return min(poll_at - now, threading.TIMEOUT_MAX)

    def must_resend(self, call: Call, response: httpx.Response, now: float) -> bool:
        """Learns from the answer. If that is a refusal to wait out, the call is queued again."""
        told = _headers.read(response.headers)
        with self._lock:
            if response.status_code != 429:
                if told and not (told.name and response.status_code == 403):  # a closed limit
                    self._learn_from_answer(call, told, response, now)
                return False

            told = told or _headers.Told()
            call.refusals += 1
            wait = told.retry_after or (None if told.remaining else told.reset) or 0
            # A meter's waits are exact, so its further refusals mean that another took the room.
            is_exact = bool(told.name and wait)
            if not is_exact and (not wait or call.refusals > 2):
                wait = max(wait, min(2 ** (call.refusals - 1), 60) * random.uniform(1, 1.5))
            self._learn(call, after_refusal(told, call.request, now, wait), now)

            has_tries = is_exact or call.refusals <= _MAX_RESENDS
            if not (call.request.can_resend and has_tries and now + wait <= call.deadline):
                return False
            self._sent.remove(call)
            self._enqueue(call)
            self._wake_first()
            return True

    def _turn(self, call: Call, limit: _Limit, now: float) -> tuple[float, float]:
        """When to look at the call again, and when the limit has room for it if it is next."""
        if self._first_calls()[limit] is not call:
            return call.deadline, now
        quota = limit.quota
        cost = quota.cost(call.request)
        room_at = quota.room_at(cost)
        if room_at > call.deadline:
            return now, now  # The caller gets the server's own answer.

        times = [call.deadline]
        for other in self._sent:
            counts_until = other.sent_at + min(quota.period, _IN_FLIGHT)
            if other.lane.limit is limit and counts_until > now:
                cost += quota.cost(other.request)
                times.append(counts_until)
        times.append(quota.room_at(cost))
        if quota.name and call.request.can_resend and room_at - now > _RECHECK_WAITS_OVER:
            megabytes = call.request.size // 1_000_000 if call.refusals else 0
            times.append(max(quota.told_at, limit.sent_at) + _RECHECK * (1 + megabytes))
        return min(times), room_at

    def _learn_from_answer(
        self, call: Call, told: _headers.Told, response: httpx.Response, now: float
    ) -> None:
        limit = call.lane.limit
        if quota := after_answer(told, call.request, now):
            self._learn(call, quota, now)
        elif limit and not response.is_error:
            self._learn(call, limit.quota.widened(now), now)

    def _learn(self, call: Call, quota: Quota, now: float) -> None:
        def tightness(quota: Quota) -> tuple[float, float]:
            return max(quota.room_at(quota.cost(call.request)), now), -quota.level_at(now)

        def is_news(limit: _Limit) -> bool:
            # Answers to requests that overlapped come in any order, so the tighter one stands.
            return call.sent_at >= limit.quota.told_at or tightness(quota) >= tightness(limit.quota)

        limit = call.lane.limit
        if limit and not is_news(limit):
            return
        if quota.unit:
            key = (call.request.account, quota.unit)
            limit = self._account_limits.setdefault(key, _Limit(quota))
            # Only a limit of the whole account is known to hold for other ids in the path.
            pattern = (call.request.account, call.request.pattern)
            self._lanes.setdefault(pattern, _Lane()).limit = limit
        elif not limit or limit.quota.unit:
            limit = _Limit(quota)
        if is_news(limit):
            limit.quota = quota
        call.lane.limit = limit

    def _enqueue(self, call: Call) -> None:
        bisect.insort(call.lane.waiting, call, key=lambda other: other.number)
        self._queued.add(call.lane)

    def _dequeue(self, call: Call) -> None:
        call.lane.waiting.remove(call)
        if not call.lane.waiting:
            self._queued.remove(call.lane)

    def _first_calls(self) -> dict[_Limit | None, Call]:
        """The earliest call that waits for each limit."""
        latest_first = sorted(self._queued, key=lambda lane: -lane.waiting[0].number)
        return {lane.limit: lane.waiting[0] for lane in latest_first}

    def _wake_first(self) -> None:
        for call in self._first_calls().values():
            call.wake()

    def _sweep(self, now: float) -> None:
        """Forgets the idle lanes that tell nothing, each time that their number doubles."""
        if len(self._lanes) < self._sweep_at:
            return
        busy = self._queued | {call.lane for call in self._sent}
        self._lanes = {
            key: lane
            for key, lane in self._lanes.items()
            if lane in busy or lane.is_worth_keeping(now)
        }
        self._sweep_at = 2 * len(self._lanes) + 100
