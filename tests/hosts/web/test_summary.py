"""`/health` and the page's totals: never healthier than the store, and no dearer than they show."""

import asyncio
import re
from contextlib import suppress
from datetime import datetime

import pytest

from cronroute import CronHandler, Task, TickFailed
from cronroute.hosts.web import create_app
from cronroute.runtime.clock import clock
from tests.hosts.web.support import BEARER, TOKEN, client_of, nothing, raising
from tests.hosts.web.test_sign_out import sign_in, sign_out
from tests.support import Link, virtual

SIZES = pytest.mark.parametrize("size", [5, 300])


class CountingLink(Link):
    """Counts the keys and the ranges that are asked for."""

    asked = 0

    async def _call(self, method, argument):
        self.asked += len(argument)
        return await super()._call(method, argument)


def fleet(size, store=None):
    tasks = {f"t{n}": Task(nothing, "0 0 29 2 *") for n in range(size - 1)}
    handler = CronHandler(tasks | {"bad": Task(raising(OSError("full")))}, store=store or Link())
    return handler, client_of(create_app(handler, token=TOKEN), headers=BEARER)


async def fail_elsewhere(handler):
    with suppress(TickFailed):
        await handler.fire("bad")


async def status(client, query=""):
    return (await client.get(f"/health{query}")).status_code


@SIZES
@virtual
async def test_health_knows_at_once_what_this_app_did(size):
    _, client = fleet(size)
    assert await status(client) == (await client.head("/health")).status_code == 200
    await client.post("/fire?task=bad")
    response = await client.get("/health")
    (problem,) = response.json()["problems"]
    assert (response.status_code, problem["task"], problem["kind"]) == (503, "bad", "failing")
    assert "OSError: full" in problem["detail"]
    assert (await status(client, "?task=t0"), await status(client, "?task=bad")) == (200, 503)
    await client.post("/pause?task=bad")
    assert await status(client) == 200


@pytest.mark.parametrize(
    ("size", "wait", "query"),
    [(100, 0, ""), (300, 0.01, "?max_age=0"), (300, 11, ""), (300, 3600, "?max_age=1d")],
)
@virtual
async def test_health_soon_knows_what_happened_elsewhere(size, wait, query):
    handler, client = fleet(size)
    assert await status(client) == 200
    await asyncio.sleep(wait / 2)
    await fail_elsewhere(handler)
    await asyncio.sleep(wait / 2)
    assert await status(client, query) == 503


@virtual
async def test_health_tells_its_age_which_is_never_over_15_seconds():
    _, client = fleet(300)
    ages = []
    for wait in (0, 7, 7, 100, 149, 157, 170, 4000):
        await asyncio.sleep(wait)
        checked_at = (await client.get("/health")).json()["checked_at"]
        ages.append(round(clock().time() - datetime.fromisoformat(checked_at).timestamp()))
    assert ages[:3] == [0, 7, 4]
    assert max(ages) <= 15


@SIZES
@pytest.mark.parametrize("trouble", ["down", "hangs"])
@virtual
async def test_health_is_503_as_soon_as_the_store_is_down(size, trouble):
    handler, client = fleet(size)
    assert await status(client) == 200
    setattr(handler.store, trouble, True)
    assert await status(client) == 503
    assert "last known state" in (await client.get("/")).text


@virtual
async def test_health_notices_that_nothing_is_serving():
    handler = CronHandler({"t": Task(nothing, "* * * * *")}, store=Link())
    strict, lenient = (
        client_of(create_app(handler, token=TOKEN, **options), headers=BEARER)
        for options in ({}, {"overdue_after": "1h"})
    )
    await strict.post("/tick")
    await asyncio.sleep(200)
    assert [p["kind"] for p in (await strict.get("/health")).json()["problems"]] == ["overdue"]
    assert await status(lenient) == 200


@SIZES
@virtual
async def test_tasks_that_come_and_go_are_counted(size):
    handler, client = fleet(size)
    await fail_elsewhere(handler)
    assert await status(client) == 503
    task = handler.tasks["bad"]
    handler.remove("bad")
    assert await status(client) == 200
    handler.add("bad", task)
    assert await status(client) == 503


@virtual
async def test_a_follower_that_fails_for_a_stored_schedule_is_failing_when_read_alone():
    handler, client = fleet(300)
    handler.add("first", Task(nothing))
    handler.add("then", Task(raising(OSError("full")), after=["first"]))
    await handler.schedules.put("first", "acme", "* * * * *")
    await asyncio.sleep(70)
    await client.post("/tick")
    (problem,) = (await client.get("/health?task=then")).json()["problems"]
    assert (problem["task"], problem["schedule_id"]) == ("then", "acme")
    assert "acme · Failed: OSError: full" in (await client.get("/?q=then")).text


@virtual
async def test_the_rows_on_the_page_are_read_afresh():
    handler, client = fleet(300)
    await client.get("/")
    await fail_elsewhere(handler)
    assert "Failed: OSError: full" in (await client.get("/?q=bad")).text


@pytest.mark.parametrize("path", ["/", "/health", "/tasks?limit=50", "/tasks/t0/schedules?limit=9"])
@virtual
async def test_a_request_asks_no_more_of_the_store_for_a_large_handler(path):
    asked = []
    for size in (50, 1000):
        handler, client = fleet(size, CountingLink())
        many = [{"id": n, "schedule": "0 0 29 2 *"} for n in range(size)]
        await handler.schedules.put_many("t0", many)
        await client.get("/health")
        handler.store.asked = 0
        assert (await client.get(path)).status_code == 200
        asked.append(handler.store.asked)
    assert 0 < asked[1] <= asked[0]


@pytest.mark.parametrize("was_ever_read", [False, True])
@virtual
async def test_after_a_quiet_spell_the_page_reads_only_its_rows_and_claims_no_more(was_ever_read):
    asked = []
    for size in (50, 1000):
        handler, client = fleet(size, CountingLink())
        await handler.schedules.put("t0", "a", "0 0 29 2 *")
        if was_ever_read:
            await client.get("/health")
            await asyncio.sleep(3600)
        await handler.pause("t1", "migrating")
        await fail_elsewhere(handler)
        handler.store.asked = 0
        text = (await client.get("/")).text
        asked.append(handler.store.asked)
    assert asked[1] < 1.1 * asked[0]
    assert "migrating" in text and "has stored schedules" in text
    assert "Still checking 1,000 tasks" in text and "As of" not in text
    assert re.findall('<dd class="">(.*)</dd>', text) == ["…"] * 4
    await asyncio.sleep(1)  # with no script to ask for the rest, a reload has it
    assert re.search(r"<title>\s*1 failing", (await client.get("/")).text)


@pytest.mark.parametrize(("method", "path"), [("GET", "/?show=failing"), ("POST", "/refresh")])
@virtual
async def test_a_filter_and_a_refresh_wait_for_every_task(method, path):
    handler, client = fleet(300)
    await fail_elsewhere(handler)
    assert "OSError: full" in (await client.request(method, path)).text


@virtual
async def test_the_background_reading_stops_when_nobody_watches():
    handler, client = fleet(300)
    await client.get("/")
    await asyncio.sleep(160)
    calls = handler.store.calls
    await asyncio.sleep(3600)
    assert handler.store.calls == calls


@virtual
async def test_an_outage_shows_no_last_known_state_to_a_cookie_that_may_be_signed_out():
    handler, _ = fleet(5)
    here, there = (create_app(handler, token=TOKEN) for _ in range(2))
    ended, live = await sign_in(here), await sign_in(here)
    await sign_out(there, ended)
    await asyncio.sleep(120)
    await fail_elsewhere(handler)
    await client_of(here, headers=live).get("/")
    handler.store.down = True
    await asyncio.sleep(3600)
    pages = [(await client_of(here, headers=each).get("/")).text for each in (live, ended)]
    assert ["OSError: full" in page for page in pages] == [True, False]
    filtered = (await client_of(here, headers=ended).get("/?show=failing")).text
    assert re.search("Which tasks are failing isn.t known", filtered)


@pytest.mark.parametrize(
    "body", ["[]", '{"shown": 7}', '{"open": [7]}', '{"open": [{"x": 1}]}', '{"shown": {}}', "{"]
)
@virtual
async def test_a_refresh_that_makes_no_sense_is_a_400(body):
    assert (await fleet(5)[1].post("/refresh", content=body)).status_code == 400
