"""Scripted servers, and an event loop whose clock jumps to the next timer."""

import asyncio
import base64
import json
import math
import selectors
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass, field
from email.utils import formatdate
from typing import Any

import httpx

from didbot_pace import AsyncPacedTransport

EPOCH = 1_800_000_000
REPO = "/xrpc/com.atproto.repo."


class _Selector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        assert timeout is not None, "every task waits, and no timer is set"
        self.now += timeout and max(timeout, 1e-6)
        return []


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._clock = _Selector()
        super().__init__(self._clock)

    def time(self) -> float:
        return self._clock.now


def run(test: Coroutine[Any, Any, None]) -> None:
    loop = _Loop()
    try:
        loop.run_until_complete(test)
    finally:
        loop.close()


def now() -> float:
    return asyncio.get_running_loop().time()


def token(account: str, **claims: object) -> dict[str, str]:
    payload = base64.urlsafe_b64encode(json.dumps({"sub": account, **claims}).encode())
    return {"authorization": f"Bearer e30.{payload.decode().rstrip('=')}.c2ln"}


def refusal(**headers: str) -> httpx.Response:
    return httpx.Response(429, headers={k.replace("_", "-"): v for k, v in headers.items()})


def _figures(status: int, size: int, period: float, left: float, reset: int) -> httpx.Response:
    headers = {
        "date": formatdate(EPOCH + now(), usegmt=True),
        "ratelimit-limit": str(size),
        "ratelimit-remaining": str(int(left)),
        "ratelimit-reset": str(EPOCH + reset),
        "ratelimit-policy": f"{size};w={math.ceil(period)}",
    }
    return httpx.Response(status, headers=headers)


@dataclass
class Bucket:
    """Answers as a write meter does."""

    size: int
    rate: float
    name: str = "ops"
    full_at: float = 0

    def charge(self, cost: int = 1) -> httpx.Response:
        start = max(self.full_at, now())
        wait = start - now() - (self.size - cost) / self.rate
        unit = cost if self.name == "bytes" else 1
        size, period = self.size // unit, self.size / self.rate
        if wait > 1e-6:
            response = _figures(429, size, period, 0, math.ceil(now() + wait))
            response.headers["retry-after-ms"] = str(math.ceil(wait * 1000))
        else:
            self.full_at = start + cost / self.rate
            left = self.size - (self.full_at - now()) * self.rate + 1e-6
            left = left // unit if left >= cost else 0
            response = _figures(200, size, period, left, math.ceil(self.full_at))
        response.headers["ratelimit-name"] = self.name
        return response


@dataclass
class Window:
    """Answers as a stock PDS does."""

    size: int
    period: float
    spent: int = 0
    reset_at: float = -1

    def charge(self, cost: int = 1) -> httpx.Response:
        if now() >= self.reset_at:
            self.spent, self.reset_at = 0, now() + self.period
        self.spent += cost
        status, left = 200 if self.spent <= self.size else 429, max(self.size - self.spent, 0)
        response = _figures(status, self.size, self.period, left, int(self.reset_at))
        if status == 429:
            response.headers["retry-after"] = str(math.ceil(self.reset_at - now()))
        return response


@dataclass
class Seen:
    at: float
    request: httpx.Request
    status: int


@dataclass
class Server:
    """Has `answer` decide on each request as it arrives, and answers after `latency`."""

    answer: Callable[[httpx.Request], httpx.Response]
    latency: Callable[[httpx.Request], float] = lambda _: 0.01
    seen: list[Seen] = field(default_factory=list)

    def client(self, **options: float) -> httpx.AsyncClient:
        transport = AsyncPacedTransport(httpx.MockTransport(self.handle), **options)
        return httpx.AsyncClient(transport=transport, base_url="https://pds.test")

    async def handle(self, request: httpx.Request) -> httpx.Response:
        response = self.answer(request)
        self.seen.append(Seen(now(), request, response.status_code))
        await asyncio.sleep(self.latency(request))
        return response

    @property
    def refusals(self) -> int:
        return sum(seen.status == 429 for seen in self.seen)

    @property
    def landed(self) -> list[httpx.Request]:
        return [seen.request for seen in self.seen if seen.status != 429]


def scripted(*responses: httpx.Response) -> Server:
    """Gives these answers, and then 200."""
    script = iter(responses)
    return Server(lambda _: next(script, httpx.Response(200)))


async def seconds_for(request: Awaitable[httpx.Response], status: int = 200) -> float:
    start = now()
    assert (await request).status_code == status
    return now() - start
