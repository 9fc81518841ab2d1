"""Threads, timeouts, proxies and tokens."""

import json
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace
from typing import Any

import httpx
import pytest
from atproto_client import AsyncClient, Client
from atproto_client.request import AsyncRequest, Request
from harness import EPOCH, Server, now, refusal, token

from didbot_pace import AsyncPacedTransport, PacedTransport, _transport


class Clock:
    """The time of `PacedTransport`. A wait takes none, and moves the clock unless it is stopped."""

    def __init__(self) -> None:
        self.now = 0.0
        self.is_stopped = False
        self.waiting: set[threading.Thread] = set()
        self.changed = threading.Condition()

    def wait(self, seconds: float) -> None:
        with self.changed:
            self.waiting.add(threading.current_thread())
            self.changed.notify_all()
            if self.is_stopped:
                self.changed.wait(0.001)
            else:
                self.now += seconds


@pytest.fixture
def clock(monkeypatch: pytest.MonkeyPatch) -> Clock:
    clock = Clock()
    event = SimpleNamespace(set=lambda: None, wait=clock.wait)
    monkeypatch.setattr(_transport, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(_transport, "threading", SimpleNamespace(Event=lambda: event))
    return clock


def test_threads_are_served_in_order(clock: Clock) -> None:
    landed = []

    def answer(request: httpx.Request) -> httpx.Response:
        landed.append(int(request.content))
        return httpx.Response(200, headers={"ratelimit": "limit=1, remaining=0, reset=10"})

    client = httpx.Client(transport=PacedTransport(httpx.MockTransport(answer)))
    client.post("https://pds.test", content="0")
    clock.is_stopped = True
    with ThreadPoolExecutor(8) as threads:
        posts = []
        for number in range(1, 9):
            posts.append(threads.submit(client.post, "https://pds.test", content=str(number)))
            with clock.changed:
                assert clock.changed.wait_for(lambda: len(clock.waiting) == len(posts), 60)
        try:
            for post in posts:
                clock.now += 10
                post.result(60)
        finally:
            clock.is_stopped = False
    assert landed == list(range(9))


def test_only_a_writes_timeouts_allow_for_a_hold() -> None:
    echo = httpx.MockTransport(lambda sent: httpx.Response(200, json=sent.extensions["timeout"]))
    client = httpx.Client(transport=PacedTransport(echo), base_url="https://pds.test")
    assert client.post("/").json() == {"connect": 5, "pool": 35, "read": 35, "write": 35}
    assert set(client.post("/", timeout=None).json().values()) == {None}
    assert set(client.get("/").json().values()) == {5}


@pytest.mark.parametrize("max_wait", [-1, float("nan")])
def test_a_bad_bound_is_named(max_wait: float) -> None:
    with pytest.raises(ValueError, match="max_wait"):
        PacedTransport(max_wait=max_wait)


class EchoTarget(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.path.encode())


@pytest.fixture
def echo_url() -> Iterator[str]:
    with HTTPServer(("127.0.0.1", 0), EchoTarget) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("no_proxy", ["", "127.0.0.1"])
def test_the_environments_proxy_is_used_as_httpx_uses_it(
    no_proxy: str, echo_url: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("http_proxy", echo_url)
    monkeypatch.setenv("no_proxy", no_proxy)
    with httpx.Client(transport=PacedTransport()) as client:
        target = client.get(f"{echo_url}/notes").text
    assert target == httpx.get(f"{echo_url}/notes").text
    assert target == ("/notes" if no_proxy else f"{echo_url}/notes")


class Pds:
    """Its tokens last two hours, and it refuses writes for the first five."""

    def __init__(self) -> None:
        self.expiries: dict[str, float] = {}

    def session(self) -> dict[str, Any]:
        expiry = int(time.time()) + 7_200
        header = token("did:plc:alice", exp=expiry)["authorization"]
        self.expiries[header] = expiry
        jwt = header.removeprefix("Bearer ")
        return {"did": "did:plc:alice", "handle": "a.test", "accessJwt": jwt, "refreshJwt": jwt}

    def saved_session(self) -> str:
        session = self.session()
        return ":::".join(session[key] for key in ("handle", "did", "accessJwt", "refreshJwt"))

    def answer(self, request: httpx.Request) -> httpx.Response:
        if request.url.path.endswith("Session"):
            return httpx.Response(200, json=self.session())
        if self.expiries[request.headers["authorization"]] <= time.time():
            return httpx.Response(400, json={"error": "ExpiredToken", "message": ""})
        if time.time() < EPOCH + 18_000:
            return refusal(retry_after="18000")
        return httpx.Response(200, json={"uri": json.loads(request.content)["repo"], "cid": "c"})


def follow_time(monkeypatch: pytest.MonkeyPatch, client: Client | AsyncClient) -> None:
    monkeypatch.setattr(
        client, "get_current_time", lambda: client.get_time_from_timestamp(int(time.time()))
    )


def test_a_write_lands_after_a_wait_that_outlives_its_token(
    clock: Clock, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(time, "time", lambda: EPOCH + clock.now)
    pds, events = Pds(), []
    client = Client(request=Request(transport=PacedTransport(httpx.MockTransport(pds.answer))))
    follow_time(monkeypatch, client)
    client.login(session_string=pds.saved_session(), fetch_bsky_profile=False)
    client.on_session_change(lambda event, _: events.append(event.value))
    assert client.send_post("hello", "did:plc:alice").uri == "did:plc:alice"
    assert events == ["refresh"]  # So an app that saves its session has the new one.


async def test_an_async_write_lands_after_a_wait_that_outlives_its_token(
    monkeypatch: pytest.MonkeyPatch,
) -> None:
    pds = Pds()
    server = Server(pds.answer)
    transport = AsyncPacedTransport(httpx.MockTransport(server.handle))
    client = AsyncClient(request=AsyncRequest(transport=transport))
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: EPOCH + now())
        follow_time(patch, client)
        await client.login(session_string=pds.saved_session(), fetch_bsky_profile=False)
        assert (await client.send_post("hello", "did:plc:alice")).uri == "did:plc:alice"
    assert sum(seen.request.url.path.endswith("refreshSession") for seen in server.seen) == 1
