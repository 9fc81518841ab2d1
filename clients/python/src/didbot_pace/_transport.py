"""The two transports. They differ only in how they wait."""

import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar
from urllib.request import getproxies, proxy_bypass

import anyio
import httpx

from ._schedule import Call, Schedule
from ._session import client_to_renew, is_expiring, take_token

_Transport = TypeVar("_Transport", httpx.BaseTransport, httpx.AsyncBaseTransport)

# A stock PDS's longest window is a day.
_MAX_WAIT = 86_460
_HOLD = 30


class _Paced(Generic[_Transport]):
    def __init__(
        self,
        transport: _Transport | None,
        default: Callable[..., _Transport],
        max_wait: float,
        hold: float,
    ) -> None:
        if not (max_wait >= 0 and hold >= 0):
            raise ValueError(f"max_wait and hold must be 0 seconds or more, not {max_wait}, {hold}")
        self._schedule = Schedule(max_wait)
        self._hold = hold
        # A client that is given a transport no longer reads HTTPS_PROXY and the like.
        proxies = {} if transport else getproxies()
        self._transports: dict[str, _Transport] = {"direct": transport or default()}
        for scheme in ("http", "https"):
            if proxy := proxies.get(scheme) or proxies.get("all"):
                url = proxy if "://" in proxy else f"http://{proxy}"
                self._transports[scheme] = default(proxy=url)

    def _transport_for(self, url: httpx.URL) -> _Transport:
        is_proxied = url.scheme in self._transports and not proxy_bypass(url.netloc.decode())
        return self._transports[url.scheme if is_proxied else "direct"]

    def _to_send(self, request: httpx.Request) -> httpx.Request:
        """A copy whose timeouts allow for a server that holds a write before it reads it."""
        timeouts = dict(request.extensions.get("timeout", {}))
        if request.method not in ("GET", "HEAD", "OPTIONS"):
            for phase in ("pool", "write", "read"):
                if timeouts.get(phase) is not None:
                    timeouts[phase] += self._hold
        extensions = {**request.extensions, "timeout": timeouts}
        return httpx.Request(
            request.method,
            request.url,
            headers=request.headers,
            stream=request.stream,
            extensions=extensions,
        )


class PacedTransport(_Paced[httpx.BaseTransport], httpx.BaseTransport):
    """Paces an `httpx.Client` by the rate limit headers, and sends a request again after a 429.

    Args:
        transport: Sends the requests. Pass an `httpx.HTTPTransport` to set TLS, HTTP/2 or the pool.
        max_wait: The most seconds that one request waits. Past that, the caller gets the 429.
        hold: Seconds that are added to a write's timeouts, because a server may hold it.
    """

    def __init__(
        self,
        transport: httpx.BaseTransport | None = None,
        *,
        max_wait: float = _MAX_WAIT,
        hold: float = _HOLD,
    ) -> None:
        super().__init__(transport, httpx.HTTPTransport, max_wait, hold)

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        request = self._to_send(request)
        with self._schedule.enter(request, time.monotonic()) as call:
            while True:
                if self._wait(call) and (client := client_to_renew(request)):
                    take_token(request, client)
                    if is_expiring(request):
                        client.com.atproto.server.get_session()  # Any call refreshes first.
                        take_token(request, client)
                response = self._transport_for(request.url).handle_request(request)
                if not self._schedule.must_resend(call, response, time.monotonic()):
                    return response
                response.close()

    def _wait(self, call: Call) -> bool:
        """Waits for the call's turn, and says whether it had to."""
        has_waited = False
        while True:
            woken = threading.Event()
            if not (seconds := self._schedule.poll(call, time.monotonic(), woken.set)):
                return has_waited
            has_waited = True
            woken.wait(seconds)

    def close(self) -> None:
        for transport in self._transports.values():
            transport.close()


class AsyncPacedTransport(_Paced[httpx.AsyncBaseTransport], httpx.AsyncBaseTransport):
    """`PacedTransport` for an `httpx.AsyncClient`. A request cancelled in its wait is not sent."""

    def __init__(
        self,
        transport: httpx.AsyncBaseTransport | None = None,
        *,
        max_wait: float = _MAX_WAIT,
        hold: float = _HOLD,
    ) -> None:
        super().__init__(transport, httpx.AsyncHTTPTransport, max_wait, hold)

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        request = self._to_send(request)
        with self._schedule.enter(request, anyio.current_time()) as call:
            while True:
                if await self._wait(call) and (client := client_to_renew(request)):
                    take_token(request, client)
                    if is_expiring(request):
                        await client.com.atproto.server.get_session()
                        take_token(request, client)
                response = await self._transport_for(request.url).handle_async_request(request)
                if not self._schedule.must_resend(call, response, anyio.current_time()):
                    return response
                await response.aclose()

    async def _wait(self, call: Call) -> bool:
        has_waited = False
        while True:
            woken = anyio.Event()
            if not (seconds := self._schedule.poll(call, anyio.current_time(), woken.set)):
                return has_waited
            has_waited = True
            with anyio.move_on_after(seconds):
                await woken.wait()

    async def aclose(self) -> None:
        for transport in self._transports.values():
            await transport.aclose()
