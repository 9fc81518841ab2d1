"""How fast and in what order requests go."""

import asyncio
import json
from email.utils import formatdate

import httpx
import pytest
from harness import EPOCH, REPO, Bucket, Server, Window, now, refusal, scripted, seconds_for, token

DATE = formatdate(EPOCH, usegmt=True)


@pytest.mark.parametrize("tasks", [1, 8])
@pytest.mark.parametrize("latency", [0.01, 0.3])
@pytest.mark.parametrize("name", ["ops", "bytes", "follows"])
async def test_a_bucket_is_spent_at_its_rate(name: str, latency: float, tasks: int) -> None:
    bucket = Bucket(20 * (cost := 100 if name == "bytes" else 1), 2 * cost, name)
    server = Server(lambda _: bucket.charge(cost), lambda _: latency)
    client, writes = server.client(), iter(range(300))

    async def work() -> None:
        for _ in writes:
            await client.post("/notes", content=b"x" * 100)

    await asyncio.gather(*(work() for _ in range(tasks)))
    assert (len(server.landed), server.refusals) == (300, 0)
    assert now() < 1.02 * 280 / 2


async def test_routes_and_batches_share_the_ops_bucket() -> None:
    bucket = Bucket(50, 1)
    server = Server(lambda request: bucket.charge(len(json.loads(request.content)["writes"])))
    client = server.client()
    for _ in range(20):
        for method, count in [("createRecord", 1), ("applyWrites", 30), ("deleteRecord", 1)]:
            await client.post(REPO + method, json={"writes": [{}] * count})
    assert server.refusals == 0
    assert now() < 1.05 * (20 * 32 - 50)


async def test_a_stock_pds_is_paced_by_its_points() -> None:
    window = Window(5_000, 3_600)
    server = Server(lambda request: window.charge(600 if "apply" in request.url.path else 3))
    client = server.client()
    batch = {"writes": [{"$type": "com.atproto.repo.applyWrites#create"}] * 200}
    for _ in range(8):
        await client.post(REPO + "applyWrites", json=batch)
    await client.post(REPO + "createRecord", json={})
    await asyncio.gather(*(client.post(REPO + "createRecord", json={}) for _ in range(90)))
    assert server.refusals == 0
    assert sum(seen.at < 3_600 for seen in server.seen) == 8 + 66
    assert now() < 3_603


async def test_a_small_upload_does_not_wait_as_long_as_a_large_one() -> None:
    bucket = Bucket(64_000, 64_000 / 3_600, "bytes")
    client = Server(lambda request: bucket.charge(len(request.content))).client()
    await client.post("/blobs", content=b"x" * 50_000)
    assert await seconds_for(client.post("/blobs", content=b"x" * 100)) < 1


@pytest.mark.parametrize("limit", [Bucket(5, 1), Window(5, 5)])
async def test_tasks_that_start_at_once_land_in_order(limit: Bucket | Window) -> None:
    server = Server(lambda _: limit.charge())
    client = server.client()
    await asyncio.gather(*(client.post("/notes", json=number) for number in range(100)))
    assert [json.loads(request.content) for request in server.landed] == list(range(100))
    assert server.refusals == 95  # Nothing was known when they started.


async def test_a_server_that_tells_only_retry_after_is_not_flooded() -> None:
    window = Window(10, 5)

    def answer(_: httpx.Request) -> httpx.Response:
        wait = window.charge().headers.get("retry-after")
        return refusal(retry_after=wait) if wait else httpx.Response(200)

    server = Server(answer)
    client = server.client()
    await asyncio.gather(*(client.post("/notes") for _ in range(200)))
    assert len(server.landed) == 200
    assert server.refusals < 300
    assert now() < 1.2 * 95


@pytest.mark.parametrize(
    "headers",
    [
        {"ratelimit": "limit=3, remaining=0, reset=40"},
        {"ratelimit": '"a, b";r=9;t=900, "c";r=0;t=40', "ratelimit-policy": '"c";q=3;w=60'},
        {"ratelimit": '"c"; r=0', "ratelimit-policy": '"b";q=9;w=900, "c"; q=3; w=40'},
        {"x-ratelimit-remaining": "0", "x-ratelimit-reset": "40"},
        {"ratelimit-remaining": "0", "ratelimit-reset": str(EPOCH + 39), "date": DATE},
        {"ratelimit-remaining": "0", "ratelimit-reset": f"{EPOCH + 40}000", "date": DATE},
        {"ratelimit-remaining": "0", "ratelimit-limit": "3", "ratelimit-policy": "9;w=5, 3;w=40"},
    ],
)
async def test_each_form_of_the_headers_is_read(headers: dict[str, str]) -> None:
    client = scripted(httpx.Response(200, headers=headers)).client()
    await client.post("/notes")
    assert await seconds_for(client.post("/notes")) == pytest.approx(40, abs=0.1)


@pytest.mark.parametrize(
    "headers",
    [
        {"retry-after": "39.99"},
        {"retry-after": "41", "retry-after-ms": "40000"},
        {"retry-after": formatdate(EPOCH + 40, usegmt=True), "date": DATE},
        {"ratelimit-reset": "40"},
    ],
)
async def test_each_form_of_a_refusals_wait_is_read(headers: dict[str, str]) -> None:
    client = scripted(httpx.Response(429, headers=headers)).client()
    assert await seconds_for(client.post("/notes")) == pytest.approx(40, abs=0.1)


@pytest.mark.parametrize("junk", ["", "-1", "nan", "inf", "soon", '";=,', "1 Jan 99999999999 0:0"])
async def test_figures_that_make_no_sense_hold_nothing(junk: str) -> None:
    names = ["ratelimit", "ratelimit-limit", "ratelimit-reset", "ratelimit-policy", "date", "age"]
    headers = {"ratelimit-remaining": "0", **dict.fromkeys(names, junk)}
    client = scripted(httpx.Response(200, headers=headers)).client()
    await client.post("/notes")
    assert await seconds_for(client.post("/notes")) < 1


async def test_a_late_answer_does_not_undo_a_newer_one() -> None:
    window = Window(2, 100)
    server = Server(lambda _: window.charge(), lambda request: float(request.content))
    client = server.client()
    await asyncio.gather(*(client.post("/notes", content=delay) for delay in ("2", "1")))
    await client.post("/notes", content="0")
    assert server.refusals == 0


async def test_a_new_token_keeps_its_accounts_limit() -> None:
    window = Window(1, 100)
    server = Server(lambda _: window.charge())
    client = server.client()
    for expiry in (1, 2):
        await client.post("/notes", headers=token("alice", exp=expiry))
    assert server.refusals == 0


async def test_a_limit_that_is_lifted_is_noticed_within_a_minute() -> None:
    bucket = Bucket(1, 1 / 3_600)
    server = Server(lambda _: bucket.charge() if now() < 5 else httpx.Response(200))
    client = server.client()
    await asyncio.gather(*(client.post("/notes") for _ in range(50)))
    assert len(server.landed) == 50
    assert now() < 61


async def test_a_wait_of_another_server_is_not_cut_short() -> None:
    server = scripted(refusal(retry_after="3600"))
    await server.client().post("/notes")
    assert [round(seen.at) for seen in server.seen] == [0, 3_600]


async def test_a_long_wait_is_logged_once(caplog: pytest.LogCaptureFixture) -> None:
    bucket = Bucket(1, 1 / 3_600)
    client = Server(lambda _: bucket.charge()).client()
    for _ in range(2):
        await client.post("/notes?key=secret")
    assert caplog.messages == ["POST pds.test/notes waits 3600 s for the limit 'ops'"]


async def test_a_short_wait_is_not_logged(caplog: pytest.LogCaptureFixture) -> None:
    await scripted(refusal(retry_after="5")).client().post("/notes")
    assert not caplog.messages


async def test_a_cancelled_request_is_not_sent_and_frees_its_place() -> None:
    window = Window(1, 100)
    server = Server(lambda _: window.charge())
    client = server.client()
    await client.post("/notes", content="first")
    cancelled, last = (asyncio.create_task(client.post("/notes", content=text)) for text in "cl")
    await asyncio.sleep(99)
    cancelled.cancel()
    assert await seconds_for(last) < 3
    assert [seen.request.content for seen in server.seen] == [b"first", b"l"]


async def test_idle_routes_are_forgotten_and_spent_ones_are_not() -> None:
    window = Window(1, 1_000)
    server = Server(lambda sent: window.charge() if sent.method == "POST" else httpx.Response(200))
    client = server.client()
    await client.post("/notes")
    for number in range(500):
        await client.get(f"/notes/{number}")
    assert len(client._transport._schedule._lanes) < 110  # type: ignore[attr-defined]
    await client.post("/notes")
    assert server.refusals == 0


async def test_small_writes_do_not_overtake_a_batch_that_waits_for_the_same_bucket() -> None:
    bucket = Bucket(10, 1)
    server = Server(lambda request: bucket.charge(10 if "apply" in request.url.path else 1))
    client = server.client()
    methods = ["applyWrites", "createRecord"] * 2 + ["createRecord"] * 20
    bodies: dict[str, object] = {"applyWrites": {"writes": [{}] * 10}, "createRecord": {}}
    for method in methods[:2]:
        await client.post(REPO + method, json=bodies[method])
    await asyncio.gather(*(client.post(REPO + name, json=bodies[name]) for name in methods[2:]))
    assert [request.url.path for request in server.landed] == [REPO + name for name in methods]


async def test_full_batches_on_the_default_budget_are_never_refused() -> None:
    bucket = Bucket(1_000, 1)
    server = Server(lambda _: bucket.charge(200))
    client = server.client()
    for _ in range(15):
        await client.post(REPO + "applyWrites", json={"writes": [{}] * 200})
    assert server.refusals == 0
    assert now() < 1.01 * 2_000


async def test_paths_that_differ_in_ids_are_paced_together() -> None:
    bucket = Bucket(20, 2)
    server = Server(lambda _: bucket.charge())
    client = server.client()
    for number in range(100):
        await client.put(f"/notes/{number}/3kq7x{number:03}?page_token={number}")
    assert server.refusals == 0


async def test_a_meters_limit_on_one_id_holds_no_other() -> None:
    buckets = {f"/rooms/{room}": Bucket(1, 0.01, "lines") for room in (1, 2)}
    client = Server(lambda request: buckets[request.url.path].charge()).client()
    await client.post("/rooms/1")
    assert await seconds_for(client.post("/rooms/2")) < 1


async def test_a_form_login_with_a_cookie_holds_no_other_accounts() -> None:
    spent = httpx.Response(200, headers={"ratelimit": '"logins";a=0;w=40'})
    client, cookie = scripted(spent).client(), {"cookie": "csrf=1"}
    for name, least, most in [("a", 0, 1), ("b", 0, 1), ("a", 39, 41)]:
        login = client.post("/login", data={"username": name}, headers=cookie)
        assert least <= await seconds_for(login) < most


async def test_a_wait_of_a_whole_day_is_waited_out() -> None:
    client = scripted(refusal(retry_after="86400")).client()
    assert await seconds_for(client.post("/notes")) >= 86_400
