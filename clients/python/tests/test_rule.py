"""A paced client never repeats a write that landed, and never holds a request that no limit which
it was told of applies to."""

import asyncio
import contextlib
import random
from collections import Counter
from collections.abc import AsyncIterator
from typing import Any

import httpx
import pytest
from harness import REPO, Bucket, Server, Window, now, refusal, scripted, seconds_for, token

LOGIN = "/xrpc/com.atproto.server.createSession"


async def test_a_refusal_after_a_redirect_does_not_repeat_the_post() -> None:
    see_other = httpx.Response(303, headers={"location": "/items/1"})
    server = scripted(see_other, refusal(retry_after="1"))
    assert (await server.client().post("/items", follow_redirects=True)).status_code == 200
    assert [seen.request.method for seen in server.seen] == ["POST", "GET", "GET"]


@pytest.mark.parametrize("status", [400, 403, 500, 503])
async def test_no_other_failure_is_sent_again(status: int) -> None:
    server = scripted(httpx.Response(status, headers={"retry-after": "1"}))
    assert await seconds_for(server.client().post("/notes"), status) < 1


async def test_a_closed_limit_holds_nothing() -> None:
    headers = {"ratelimit-name": "ops", "ratelimit-remaining": "0", "ratelimit-policy": "0;w=3600"}
    client = scripted(httpx.Response(403, headers=headers)).client()
    await client.post("/notes")
    assert await seconds_for(client.post("/notes")) < 1


async def test_a_stream_and_a_dpop_proof_are_sent_once() -> None:
    async def stream() -> AsyncIterator[bytes]:
        yield b"once"

    requests: list[dict[str, Any]] = [{"content": stream()}, {"headers": {"dpop": "proof"}}]
    for request in requests:
        client = scripted(refusal(retry_after="1")).client()
        assert await seconds_for(client.post("/notes", **request), 429) < 1


@pytest.mark.parametrize(
    ("refused", "other"),
    [
        ({"url": "/xrpc/com.atproto.identity.updateHandle"}, {"url": LOGIN}),
        ({"url": "/channels/1/lines"}, {"url": "/channels/2/lines"}),
        ({"url": "https://one.test/notes"}, {"url": "https://other.test/notes"}),
        ({}, {"method": "GET"}),
        ({"json": {"identifier": "alice"}}, {"json": {"identifier": "bob"}}),
        ({"headers": token("alice")}, {"headers": token("bob")}),
        ({"headers": {"x-api-key": "alice"}}, {"headers": {"x-api-key": "bob"}}),
        ({"params": {"api_key": "alice"}}, {"params": {"api_key": "bob"}}),
        (
            {"url": REPO + "createRecord", "json": {"collection": "app.bsky.graph.follow"}},
            {"url": REPO + "createRecord", "json": {"collection": "app.bsky.feed.post"}},
        ),
    ],
)
async def test_a_refusal_holds_only_its_like(
    refused: dict[str, Any], other: dict[str, Any]
) -> None:
    client = scripted(refusal(retry_after="300")).client()
    refused, other = ({"method": "POST", "url": "/notes", **parts} for parts in (refused, other))
    waiting = asyncio.create_task(client.request(**refused))
    await asyncio.sleep(1)
    assert await seconds_for(client.request(**other)) < 1
    assert await seconds_for(client.request(**refused)) > 298
    await waiting


async def test_a_request_that_is_never_answered_does_not_stop_the_next() -> None:
    window = Window(2, 1)
    server = Server(lambda _: window.charge(), lambda request: float(request.content))
    client = server.client()
    await client.post("/notes", content="0")
    unanswered = [asyncio.create_task(client.post("/notes", content="9999")) for _ in range(3)]
    await asyncio.sleep(0.1)
    assert await seconds_for(client.post("/notes", content="0")) < 3
    await asyncio.gather(*unanswered)


async def test_a_cached_answer_holds_nothing() -> None:
    headers = {"age": "7200", "ratelimit-remaining": "0", "ratelimit-reset": "3600"}
    client = scripted(httpx.Response(200, headers=headers)).client()
    await client.get("/notes")
    assert await seconds_for(client.get("/notes")) < 1


async def test_a_wait_past_the_bound_ends_in_the_servers_refusal() -> None:
    window = Window(1, 30 * 86_400)
    client = Server(lambda _: window.charge()).client()
    await client.post("/notes")
    assert await seconds_for(client.post("/notes"), 429) < 1


async def test_the_bound_covers_the_time_in_the_queue() -> None:
    bucket = Bucket(1, 0.1)
    client = Server(lambda _: bucket.charge()).client(max_wait=35)
    responses = await asyncio.gather(*(client.post("/notes") for _ in range(8)))
    assert [response.status_code for response in responses] == [200] * 4 + [429] * 4
    assert now() < 36


@pytest.mark.parametrize("headers", [{}, {"retry-after": "0"}, {"retry-after": "0.001"}])
async def test_a_server_that_always_refuses_is_given_up_on(headers: dict[str, str]) -> None:
    server = Server(lambda _: httpx.Response(429, headers=headers))
    assert 170 < await seconds_for(server.client().post("/notes"), 429) < 280
    assert server.refusals == 9


@pytest.mark.parametrize("seed", range(40))
async def test_the_rule_holds_against_a_random_server(seed: int) -> None:
    dice = random.Random(seed)
    routes = [(account, path) for account in ("alice", "bob") for path in ("/a", "/b", "/c")]
    limits: dict[tuple[str, str], Bucket | Window] = {}
    for route in dice.sample(routes, 3):
        size, period = dice.randint(1, 6), dice.choice([1, 20, 300])
        bucket = Bucket(size, size / period, dice.choice(["ops", "notes"]))
        limits[route] = bucket if dice.random() < 0.5 else Window(size, period)
    landed = Counter[int]()
    first_sent: dict[int, float] = {}
    told_at: dict[tuple[str, str], float] = {}

    def answer(request: httpx.Request) -> httpx.Response:
        if request.method == "GET":
            return dice.choice([refusal(retry_after="1"), *[httpx.Response(200)] * 3])
        number, route = int(request.content), (request.url.params["key"], request.url.path)
        first_sent.setdefault(number, now())
        response = limits[route].charge() if route in limits else httpx.Response(200)
        if route in limits:
            told_at.setdefault(route, now())
        if response.status_code == 429:
            return response
        landed[number] += 1
        if dice.random() < 0.1:
            raise httpx.ReadError("the answer was lost")
        status = dice.choice([200, 200, 200, 303, 500, 503])
        return httpx.Response(status, headers={**response.headers, "location": "/made"})

    client = Server(answer, lambda _: dice.choice([0, 0.05, 2, 20])).client()

    async def write(number: int) -> None:
        await asyncio.sleep(dice.uniform(0, 60))
        (account, path), start = (route := dice.choice(routes)), now()
        with contextlib.suppress(httpx.ReadError):
            await client.post(f"{path}?key={account}", content=str(number), follow_redirects=True)
        if told_at.get(route, start) >= start:
            assert first_sent[number] == start

    await asyncio.gather(*(write(number) for number in range(60)))
    assert landed == dict.fromkeys(range(60), 1)
