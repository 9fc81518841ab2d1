"""Runs one scenario with PyPI's atproto on a paced transport, and prints what happened as JSON.

Usage: pds_paced.py SCENARIO [NUMBER...], with SERVER and PASSWORD in the environment.
"""

import asyncio
import base64
import hmac
import json
import logging
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta
from logging.handlers import QueueHandler

import httpx
from atproto_client import AsyncClient, Client, Session, models
from atproto_client.request import AsyncRequest, Request

from didbot_pace import AsyncPacedTransport, PacedTransport

SERVER, PASSWORD, HANDLE = os.environ["SERVER"], os.environ["PASSWORD"], "user1.test"
POST = "app.bsky.feed.post"
statuses: list[int] = []


class Recording(httpx.HTTPTransport):
    def handle_request(self, request: httpx.Request) -> httpx.Response:
        response = super().handle_request(request)
        statuses.append(response.status_code)
        return response


class AsyncRecording(httpx.AsyncHTTPTransport):
    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        response = await super().handle_async_request(request)
        statuses.append(response.status_code)
        return response


def paced(kind: type[Client] = Client) -> Client:
    client = kind(SERVER, request=Request(transport=PacedTransport(Recording())))
    client.login(HANDLE, PASSWORD, fetch_bsky_profile=False)
    return client


async def async_paced() -> AsyncClient:
    transport = AsyncPacedTransport(AsyncRecording())
    client = AsyncClient(SERVER, request=AsyncRequest(transport=transport))
    await client.login(HANDLE, PASSWORD, fetch_bsky_profile=False)
    return client


def unpaced() -> Client:
    client = Client(SERVER)
    client.login(HANDLE, PASSWORD, fetch_bsky_profile=False)
    return client


def threads(posts: int, count: int, log_in: Callable[[], Client] = paced) -> dict[str, object]:
    client, start = log_in(), time.monotonic()
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(lambda number: client.send_post(str(number), HANDLE), range(posts)))
    return {"seconds": time.monotonic() - start}


async def tasks(posts: int, count: int) -> dict[str, object]:
    client, numbers, start = await async_paced(), iter(range(posts)), time.monotonic()

    async def work() -> None:
        for number in numbers:
            await client.send_post(str(number), HANDLE)

    await asyncio.gather(*(work() for _ in range(count)))
    return {"seconds": time.monotonic() - start}


async def until_a_long_wait() -> dict[str, object]:
    client, warnings = await async_paced(), asyncio.Queue[logging.LogRecord]()
    logging.getLogger("didbot_pace").addHandler(QueueHandler(warnings))
    create = models.ComAtprotoRepoApplyWrites.Create(collection="com.example.note", value={})
    batch = models.ComAtprotoRepoApplyWrites.Data(repo=HANDLE, writes=[create] * 200)
    for _ in range(8):
        await client.com.atproto.repo.apply_writes(batch)

    async def post_for_ever() -> None:
        while True:
            await client.send_post("again", HANDLE)

    posting = asyncio.create_task(post_for_ever())
    warning = await asyncio.wait_for(warnings.get(), 120)
    await client.com.atproto.server.get_session()  # The wait holds no other route.
    posting.cancel()
    return {"warning": warning.getMessage()}


class LastMinuteClient(Client):
    """Refreshes a token when it expires, and not 15 minutes before."""

    def get_current_time(self) -> datetime:
        return super().get_current_time() - timedelta(minutes=15)


def expiring_token(seconds: int) -> dict[str, object]:
    def encode(data: bytes) -> str:
        return base64.urlsafe_b64encode(data).decode().rstrip("=")

    client = paced(LastMinuteClient)
    client.send_post("spends the burst", HANDLE)
    session = Session.decode(client.export_session_string())
    header, payload, _ = session.access_jwt.split(".")
    claims = json.loads(base64.urlsafe_b64decode(payload + "=="))
    claims["exp"] = int(time.time()) + seconds
    signed = f"{header}.{encode(json.dumps(claims).encode())}"
    signature = hmac.digest(os.environ["PDS_JWT_SECRET"].encode(), signed.encode(), "sha256")
    session.access_jwt = f"{signed}.{encode(signature)}"
    client.login(session_string=session.encode(), fetch_bsky_profile=False)

    events = []
    client.on_session_change(lambda event, _: events.append(event.value))
    client.send_post("outlives its token", HANDLE)
    return {"events": events}


def count_posts() -> int:
    url, query = f"{SERVER}/xrpc/com.atproto.repo.listRecords", {"repo": HANDLE, "collection": POST}
    count = 0
    while records := (page := httpx.get(url, params=query).json())["records"]:
        count, query["cursor"] = count + len(records), page["cursor"]
    return count


SCENARIOS: dict[str, Callable[..., dict[str, object]]] = {
    "threads": threads,
    "unpaced": lambda posts, count: threads(posts, count, unpaced),
    "tasks": lambda *numbers: asyncio.run(tasks(*numbers)),
    "until_a_long_wait": lambda: asyncio.run(until_a_long_wait()),
    "expiring_token": expiring_token,
}

if __name__ == "__main__":
    posts_before = count_posts()
    seen = SCENARIOS[sys.argv[1]](*map(int, sys.argv[2:]))
    seen |= {"posts": count_posts() - posts_before, "refusals": statuses.count(429)}
    print(json.dumps(seen))
