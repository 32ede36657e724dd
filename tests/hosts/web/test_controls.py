"""The routes that pause, cancel, rerun and backfill, and that list stored schedules."""

import asyncio
import json
import os
from datetime import UTC, datetime

import pytest

from cronroute import CronHandler, Task
from cronroute.hosts.web import create_app
from cronroute.stores import MemoryStore
from tests.hosts.web.support import BEARER, TOKEN, ask, client_of, nothing, raising
from tests.support import sleeper, virtual

RANGE = {"start": "2024-01-01T00:00Z", "end": "2024-01-01T03:00Z"}
LINES = {"Accept": "application/x-ndjson"}


def client_for(store=None, **tasks):
    handler = CronHandler(tasks, store=store or MemoryStore())
    return handler, client_of(create_app(handler, token=TOKEN), headers=BEARER)


def statuses(response):
    return [run["status"] for run in response.json()["runs"]]


@virtual
async def test_pause_and_resume():
    _, client = client_for(t=Task(nothing, "* * * * *"))
    assert (await client.post("/tasks/t/pause", json={"reason": f"see {TOKEN}"})).status_code == 200
    assert statuses(await client.post("/tick")) == ["skipped"]
    assert (await client.get("/health")).json()["paused"]["t"]["reason"] == "see [hidden]"
    await client.post("/resume?task=t")
    await asyncio.sleep(60)
    assert statuses(await client.post("/tick")) == ["succeeded"]


@pytest.mark.parametrize(
    ("options", "is_held"),
    [
        ({"after": "t"}, True),
        ({"after": ["t", "other"]}, True),
        ({"after": "t", "run_if": "ended"}, True),
        ({"after": ["t", "other"], "run_if": "ended"}, False),
        ({"after": "t", "schedule": "0 3 * * *"}, True),
        ({"after": "t", "schedule": "*/30 * * * *"}, False),
    ],
)
@virtual
async def test_the_page_promises_a_run_only_if_no_pause_will_stop_it(options, is_held):
    hourly = Task(nothing, "0 * * * *")
    _, client = client_for(t=hourly, other=hourly, u=Task(nothing, **options))
    await client.post("/pause?task=t")
    assert ("Not while t is paused" in (await client.get("/?q=u")).text) == is_held


@pytest.mark.parametrize(
    ("path", "body", "status", "says"),
    [
        ("/tasks/u/pause", {}, 404, "no task named"),
        ("/pause", {}, 404, "no task named"),
        ("/tasks/t/pause", {"why": "x"}, 400, "'why' is none of"),
        ("/tasks/t/pause", {"reason": ["x"]}, 400, "reason is text"),
        ("/tasks/t/pause", {"reason": "x" * 501}, 400, "500"),
        ("/tasks/t/pause", "because", 400, "JSON object"),
        ("/tasks/t/pause", {"schedule_id": "nobody"}, 400, "nobody"),
        ("/tasks/u/cancel", {}, 404, "no task named"),
        ("/tasks/t/cancel", {}, 409, "no run of its own"),
        ("/tasks/t/cancel", {"schedule_id": "nobody"}, 400, "nobody"),
        ("/tasks/t/fire?schedule_id=nobody", {}, 400, "nobody"),
        ("/tasks/t/fire?schedule=acme", {}, 400, "'schedule' is none of"),
        ("/tasks/t/rerun", {}, 400, "at '' is not a time"),
        ("/tasks/t/rerun", {"at": "2024-01-01T00:30"}, 400, "2024"),
        ("/tasks/t/rerun", {"at": "2024-01-01", "upstream": "maybe"}, 400, "true or false"),
        ("/tasks/t/rerun", {"at": "2024-01-01", "timezone": "Mars"}, 400, "Mars"),
        ("/tasks/t/backfill", {"start": "2024-01-01"}, 400, "end '' is not a time"),
        ("/tasks/t/backfill", RANGE | {"end": "2199-01-01"}, 400, "future"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(path, body, status, says):
    handler = CronHandler({"t": Task(nothing, "0 * * * *")}, store=MemoryStore())
    app = create_app(handler, token=TOKEN)
    response = ask(app, "POST", path, json=body)
    assert (response.status_code, says in response.json()["error"]) == (status, True)
    assert ask(app, "GET", "/runs").json()["runs"] == []
    assert ask(app, "GET", "/health").json()["paused"] == {}


@pytest.mark.parametrize(
    "route", ["pause", "resume", "rerun", "backfill", "cancel", "fire?schedule_id=a"]
)
def test_the_controls_need_a_store(route):
    app = create_app(CronHandler({"t": Task(nothing, "0 * * * *")}), token=TOKEN)
    assert ask(app, "POST", f"/tasks/t/{route}").status_code == 501


@pytest.mark.parametrize("number", ["NaN", "Infinity", "-Infinity", "1e999"])
def test_a_payload_that_json_cannot_hold_is_refused(number):
    app = create_app(CronHandler({"t": Task(nothing)}), token=TOKEN)
    assert ask(app, "POST", "/fire?task=t", content=f'{{"n": [{number}]}}').status_code == 400


@virtual
async def test_rerun_takes_a_time_in_a_zone_and_refuses_a_busy_task():
    _, client = client_for(t=Task(sleeper(5), "0 8 * * *"))
    body = {"at": "2024-01-01 09:00", "timezone": "Europe/Berlin"}
    first = asyncio.create_task(client.post("/tasks/t/rerun", json=body))
    await asyncio.sleep(1)
    assert (await client.post("/tasks/t/rerun", json=body)).status_code == 409
    (run,) = (await first).json()["runs"]
    assert (run["scheduled_at"], run["source"]) == ("2024-01-01T08:00:00+00:00", "rerun")


@virtual
async def test_a_backfill_is_previewed_run_and_continued():
    broken = {1}

    async def hourly(ctx):
        assert ctx.scheduled_at.hour not in broken

    _, client = client_for(t=Task(hourly, "0 * * * *"))
    assert (await client.get("/tasks/t/backfill", params=RANGE)).json()["total"] == 3
    response = await client.post("/tasks/t/backfill", json=RANGE)
    assert (response.status_code, statuses(response)) == (500, ["succeeded", "failed", "succeeded"])
    preview = (await client.get("/tasks/t/backfill", params=RANGE)).json()
    assert preview == {"total": 1, "instants": ["2024-01-01T01:00:00+00:00"]}
    broken.clear()
    assert statuses(await client.post("/tasks/t/backfill", json=RANGE)) == ["succeeded"]


@virtual
async def test_a_backfills_progress_is_never_silent_for_long_and_a_second_is_refused():
    _, client = client_for(t=Task(sleeper(15), "0 * * * *"))
    first = asyncio.create_task(client.post("/tasks/t/backfill", json=RANGE, headers=LINES))
    await asyncio.sleep(1)
    assert (await client.post("/tasks/t/backfill", json=RANGE)).status_code == 409
    second = await client.post("/tasks/t/backfill", json=RANGE, headers=LINES)
    assert "backfill" in json.loads(second.text.splitlines()[-1])["error"].lower()
    *lines, last = map(json.loads, (await first).text.splitlines())
    assert [line["done"] for line in lines] == [0, 0, 1, 1, 2, 2, 3]
    assert [line["done"] for line in lines if "run" in line] == [1, 2, 3]
    assert last == {"ok": True, "failures": []}


@pytest.mark.parametrize("has_store", [True, False])
@virtual
async def test_a_request_with_a_used_key_runs_nothing(has_store):
    calls, store = [], MemoryStore() if has_store else None

    async def note():
        calls.append(1)

    def replica():
        app = create_app(CronHandler({"t": Task(note)}, store=store), token=TOKEN)
        return client_of(app, headers=BEARER)

    here = replica()
    there = replica() if has_store else here
    sent = [(here, "a"), (there, "a"), (there, "b")]
    replies = [await c.post("/fire?task=t", headers={"Idempotency-Key": key}) for c, key in sent]
    assert ([each.status_code for each in replies], len(calls)) == ([200, 409, 200], 2)


@virtual
async def test_stored_schedules_are_listed_and_have_their_own_runs():
    handler, client = client_for(t=Task(nothing))
    for id in ("a1", "a2", "b1"):
        await handler.schedules.put("t", id, "0 9 * * *", timezone="Asia/Tokyo", payload=[TOKEN])
    await client.post("/pause", json={"task": "t", "schedule_id": "a2"})
    first = (await client.get("/tasks/t/schedules?prefix=a&limit=1")).json()
    second = (await client.get(f"/schedules?task=t&prefix=a&cursor={first['next_cursor']}")).json()
    assert first["schedules"][0].pop("next_run").endswith("T09:00:00+09:00")
    assert first["schedules"] == [
        {
            "id": "a1",
            "schedule": "0 9 * * *",
            "description": "At 09:00",
            "timezone": "Asia/Tokyo",
            "payload": ["[hidden]"],
            "starts": None,
            "ends": None,
            "paused": False,
            "pause": None,
            "waiting": None,
            "problems": [],
        }
    ]
    assert [(each["id"], each["paused"]) for each in second["schedules"]] == [("a2", True)]
    assert second["next_cursor"] is None
    await client.post("/tasks/t/rerun?at=2024-01-01T00:00Z&schedule_id=b1")
    (run,) = (await client.get("/runs?task=t&schedule_id=b1")).json()["runs"]
    assert run["schedule_id"] == "b1"


def test_tasks_are_paged():
    app = create_app(CronHandler({name: Task(nothing) for name in "abc"}), token=TOKEN)
    pages = [ask(app, "GET", f"/tasks?limit=2{more}").json() for more in ("", "&cursor=b")]
    assert [[task["name"] for task in page["tasks"]] for page in pages] == [["a", "b"], ["c"]]
    assert [page["next_cursor"] for page in pages] == ["b", None]


@pytest.mark.parametrize(
    ("schedule", "next_run", "shown"),
    [
        ("30 8 * * *; 0 17 * * *", "2027-03-01T17:00", "in 7 h 59 min"),
        ("@every 2w from 2027-03-04T07:30", "2027-03-04T07:30", "in 2 d 22 h"),
        ("@at 2031-06-01T09:15", "2031-06-01T09:15", "Sun 1 Jun 2031, 09:15 UTC"),
        ("@at 2020-06-01T09:15", "", "No more runs"),
        ("H(5-5) 3 * * *", "2027-03-02T03:05", "At 03:05"),
    ],
)
def test_every_form_of_schedule_is_listed_and_shown(schedule, next_run, shown):
    app = create_app(CronHandler({"t": Task(nothing, schedule)}, store=MemoryStore()), token=TOKEN)
    (task,) = ask(app, "GET", "/tasks").json()["tasks"]
    assert (task["next_run"] or "")[:16] == next_run
    assert shown in ask(app, "GET", "/").text
    sent = {"x-vercel-cron-schedule": task["schedule"]}
    assert ask(app, "GET", "/tick", headers=sent).status_code in (200, 400)


@pytest.mark.parametrize("query", ["", "&schedule_id=acme"])
@virtual
async def test_a_run_is_cancelled_through_another_replica(query):
    task = Task(sleeper(3600))
    handler, here = client_for(t=task)
    _, there = client_for(handler.store, t=task)
    await handler.schedules.put("t", "acme", "@yearly")
    fired = asyncio.create_task(here.post(f"/fire?task=t{query}"))
    await asyncio.sleep(1)
    asked = await there.post(f"/cancel?task=t{query}")
    assert (asked.status_code, statuses(asked)) == (200, ["running"])
    assert asked.json()["runs"][0]["replica"].endswith(f":{os.getpid()}")
    ended = await asyncio.wait_for(fired, 15)
    assert (ended.status_code, statuses(ended)) == (500, ["cancelled"])
    assert (await there.post(f"/cancel?task=t{query}")).status_code == 409


@virtual
async def test_a_stored_schedule_is_fired_with_its_payload_unless_one_is_given():
    async def echo(ctx):
        return [ctx.schedule_id, ctx.trigger.payload]

    handler, client = client_for(t=Task(echo, keep_result=True))
    await handler.schedules.put("t", "acme", "@yearly", payload="stored")
    for body, payload in [(None, "stored"), ("given", "given")]:
        (run,) = (await client.post("/tasks/t/fire?schedule_id=acme", json=body)).json()["runs"]
        assert run["result"] == ["acme", payload]
        await asyncio.sleep(1)
    latest, _ = await handler.history("t", schedule_id="acme")
    listed = (await client.get("/runs?task=t&schedule_id=acme")).json()["runs"]
    assert listed[0] == latest.to_dict() | {"result_text": '["acme","given"]'}


@virtual
async def test_a_task_that_skips_itself_is_no_conflict():
    async def holiday(ctx):
        ctx.skip("a holiday")

    response = await client_for(t=Task(holiday))[1].post("/fire?task=t")
    assert (response.status_code, statuses(response)) == (200, ["skipped"])


@virtual
async def test_a_run_by_hand_gets_the_env_that_this_process_serves_with():
    async def where(ctx):
        return ctx.env

    handler, client = client_for(t=Task(where, keep_result=True))
    async with handler.serving("live"):
        assert (await client.post("/fire?task=t")).json()["runs"][0]["result"] == "live"


@virtual
async def test_a_time_with_no_offset_is_in_the_zone_of_the_task_or_its_stored_schedule():
    async def instants(path):
        return [run["scheduled_at"] for run in (await client.post(path)).json()["runs"]]

    handler, client = client_for(t=Task(nothing, "0 */12 * * *", timezone="Europe/Berlin"))
    await handler.schedules.put("t", "acme", "0 * * * *", timezone="Asia/Tokyo")
    rerun = "/tasks/t/rerun?at=2026-05-01T12:00"
    assert await instants(rerun) == ["2026-05-01T10:00:00+00:00"]
    assert await instants(f"{rerun}&schedule_id=acme") == ["2026-05-01T03:00:00+00:00"]
    day = "/tasks/t/backfill?start=2026-06-01&end=2026-06-02"
    assert (await client.get(day)).json()["instants"][0] == "2026-06-01T00:00:00+02:00"
    assert await instants(day) == ["2026-05-31T22:00:00+00:00", "2026-06-01T10:00:00+00:00"]


@virtual
async def test_every_failing_stored_schedule_is_listed():
    handler, client = client_for(t=Task(raising(OSError(f"no {TOKEN}"))))
    ends = datetime(2031, 1, 1, tzinfo=UTC)
    for n in range(60):
        await handler.schedules.put("t", f"{n:02}", "@yearly", ends=ends)
        if n % 2:
            await client.post(f"/fire?task=t&schedule_id={n:02}")
    first = (await client.get("/schedules?task=t&failing=true&limit=25")).json()
    rest = (await client.get(f"/schedules?task=t&failing=1&cursor={first['next_cursor']}")).json()
    found = first["schedules"] + rest["schedules"]
    assert [int(each["id"]) for each in found] == list(range(1, 60, 2))
    assert found[-1]["problems"][0]["run"]["reason"] == "OSError: no [hidden]"
    assert found[-1]["ends"] == "2031-01-01T00:00:00+00:00"
    assert (await client.get("/schedules?task=t&failing=maybe")).status_code == 400


@virtual
async def test_the_schedules_of_a_task_that_is_gone_are_listed_and_overdue():
    handler, client = client_for(old=Task(nothing))
    await handler.schedules.put("old", "acme", "* * * * *")
    handler.remove("old")
    await asyncio.sleep(300)
    (stored,) = (await client.get("/tasks/old/schedules")).json()["schedules"]
    (problem,) = (await client.get("/health")).json()["problems"]
    assert (problem["task"], problem["kind"], stored["problems"]) == ("old", "overdue", [problem])
    assert "1 overdue" in (await client.get("/")).text
    assert (await client.get("/tasks/other/schedules")).status_code == 404
