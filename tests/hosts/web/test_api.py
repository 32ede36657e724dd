import asyncio
import socket
import threading
from contextlib import asynccontextmanager
from datetime import datetime

import pytest

from cronroute import CronHandler, Event, Task, acquire_lock, with_lock
from cronroute.hosts.web import create_app
from cronroute.stores import MemoryStore, RedisStore
from cronroute.testing.virtual_time import run_virtual
from tests.hosts.web.support import BEARER, TOKEN, ask, client_of, nothing, raising
from tests.servers import redis_server, wait_until
from tests.support import sleeper

START = datetime.fromisoformat("2027-03-01T09:00:20Z")


def app_of(store=None, **tasks):
    tasks = {n: t if isinstance(t, Task) else Task(nothing, t) for n, t in tasks.items()}
    return create_app(CronHandler(tasks, store=store), token=TOKEN)


def ran(response):
    return [(run["task"], run["scheduled_at"][:16]) for run in response.json()["runs"]]


@pytest.mark.parametrize("method", ["GET", "POST"])
@pytest.mark.parametrize("path", ["/tick", "/tick/", "/tick?_=cache-buster"])
def test_a_bare_tick_runs_this_minute(method, path):
    response = ask(app_of(hourly="0 * * * *", other="5 * * * *"), method, path)
    assert response.status_code == 200
    assert ran(response) == [("hourly", "2027-03-01T09:00")]


def test_head_runs_nothing():
    handler = CronHandler({"t": Task(nothing, "* * * * *")}, store=MemoryStore())
    assert ask(create_app(handler, token=TOKEN), "HEAD", "/tick").status_code == 405
    assert asyncio.run(handler.history()) == []


@pytest.mark.parametrize(
    "at",
    [
        "2027-03-01T08:00:00Z",
        "2027-03-01t08:00:00z",
        "2027-03-01T08:00",
        "2027-03-01 08:00",
        "2027-03-01T09:00:00+01:00",
        "2027-03-01T09:00:00%2B0100",
        "2027-03-01T00:00:00.123456789-08:00",
        "1803888000",
    ],
)
def test_at_as_people_write_it(at):
    assert ran(ask(app_of(t="0 * * * *"), "GET", f"/tick?at={at}")) == [("t", "2027-03-01T08:00")]


def test_a_late_retry_from_google_keeps_its_instant_and_runs_once(start):
    client = start(CronHandler({"t": Task(nothing, "0 * * * *")}, store=MemoryStore()))
    headers = {"X-CloudScheduler-ScheduleTime": "2024-03-01T00:00:00.5-08:00"}
    first, again = (client.post("/tick", headers=headers) for _ in range(2))
    assert ran(first) == ran(again) == [("t", "2024-03-01T08:00")]
    assert [r.json()["runs"][0]["status"] for r in (first, again)] == ["succeeded", "skipped"]


@pytest.mark.parametrize(
    ("cron", "now", "instant"),
    [
        ("30 8 * * *", "2027-03-01T08:00:01Z", "2027-03-01T08:30"),
        ("30 8 * * *", "2027-03-01T08:59:59Z", "2027-03-01T08:30"),
        ("30 8 * * *", "2027-03-01T09:00:30Z", "2027-03-01T08:30"),
        ("0 8 * * 1", "2027-03-01T08:47:00Z", "2027-03-01T08:00"),
        ("30 * * * *", "2027-03-01T09:01:00Z", "2027-03-01T08:30"),
        ("*/10 8 * * *", "2027-03-01T08:10:40Z", "2027-03-01T08:10"),
    ],
)
def test_vercel_ticks_anywhere_in_the_hour(cron, now, instant):
    app = app_of(MemoryStore(), t=cron, other="* * * * *")
    response = ask(app, "GET", "/tick", now=now, headers={"x-vercel-cron-schedule": cron})
    assert ran(response) == [("t", instant)]


def nine_in(*zones):
    return {zone: Task(nothing, "0 9 * * *", timezone=zone) for zone in zones}


def from_vercel(app, now, scheduled=None, path="/tick"):
    headers = {"x-vercel-cron-schedule": "0 9 * * *"}
    if scheduled:
        headers["ce-vssscheduledat"] = f"2027-03-01T{scheduled}:00.000Z"
    return ask(app, "POST", path, now=f"2027-03-01T{now}Z", headers=headers)


@pytest.mark.parametrize("sends_the_time", [True, False])
@pytest.mark.parametrize(
    ("zone", "hour"), [("Europe/Berlin", "08"), ("UTC", "09"), ("America/New_York", "14")]
)
def test_a_vercel_schedule_is_routed_to_the_zone_that_is_due(zone, hour, sends_the_time):
    app = app_of(**nine_in("UTC", "Europe/Berlin", "America/New_York"))
    response = from_vercel(app, f"{hour}:14", sends_the_time and f"{hour}:00")
    assert ran(response) == [(zone, f"2027-03-01T{hour}:00")]


def test_a_vercel_schedule_in_the_wrong_zone_runs_nothing():
    app = app_of(**nine_in("Europe/Berlin"))
    assert from_vercel(app, "09:00").status_code == 400
    assert from_vercel(app, "09:00", "09:00").status_code == 400


def test_vercel_schedules_in_zones_that_coincide_each_run_once():
    tasks = nine_in("UTC", "Europe/London")
    app = app_of(MemoryStore(), **tasks)
    replies = [from_vercel(app, "09:03", "09:00").json()["runs"] for _ in tasks]
    assert [[run["status"] for run in runs] for runs in replies] == [
        ["succeeded"] * 2,
        ["skipped"] * 2,
    ]
    app = app_of(**tasks)
    assert "?timezone=" in from_vercel(app, "09:03", "09:00").json()["error"]
    response = from_vercel(app, "09:03", "09:00", "/tick?timezone=Europe/London")
    assert ran(response) == [("Europe/London", "2027-03-01T09:00")]


@pytest.mark.parametrize("zone", ["Europe/Berlin", "UTC+01:00"])
def test_the_query_gives_a_ticks_zone(zone):
    response = ask(app_of(**nine_in(zone)), "GET", f"/tick?cron=0 9 * * *&timezone={zone}")
    assert ran(response) == [(zone, "2027-03-01T08:00")]


@pytest.mark.parametrize(
    ("query", "headers", "says"),
    [
        ("cron=61 * * * *", {}, "61"),
        ("cron=", {}, "0 fields"),
        ("cron=5 * * * *", {}, "No task has the schedule"),
        ("at=yesterday", {}, "is not a time"),
        ("at=", {}, "is not a time"),
        ("at=1803888000000", {}, "Unix seconds"),
        ("at=0001-01-01T00:00%2B05:00", {}, "is not a time"),
        ("at=2027-03-01T10:00Z", {}, "in the future"),
        ("", {"x-vercel-cron-schedule": "soon"}, "soon"),
        ("", {"x-cloudscheduler-scheduletime": "noon"}, "is not a time"),
    ],
)
def test_a_bad_tick_is_a_400(query, headers, says):
    response = ask(app_of(MemoryStore(), t="0 * * * *"), "GET", f"/tick?{query}", headers=headers)
    assert response.status_code == 400
    assert says in response.json()["error"]


def test_a_future_tick_is_refused_only_where_it_would_use_up_its_instant():
    path = "/tick?at=2027-06-01T10:00Z"
    assert ran(ask(app_of(t="0 * * * *"), "GET", path)) == [("t", "2027-06-01T10:00")]
    locked = Task(nothing, "0 * * * *", middleware=[with_lock(MemoryStore())])
    assert ask(app_of(t=locked), "GET", path).status_code == 400


def test_a_failed_tick_is_a_500_that_says_why():
    app = app_of(bad=Task(raising(OSError("no \udcff disk")), "0 * * * *"), good="0 * * * *")
    response = ask(app, "GET", "/tick")
    assert (response.status_code, response.json()["ok"]) == (500, False)
    reasons = {run["task"]: run["reason"] for run in response.json()["runs"]}
    assert reasons == {"bad": "OSError: no \udcff disk", "good": None}
    assert "Traceback" not in response.text


def test_a_broken_handler_is_a_500_that_says_why(start):
    handler = CronHandler()
    client = start(handler)
    handler.add("late", Task(nothing, after=["typo"]))
    for path in ("/tick", "/tasks", "/"):
        response = client.get(path)
        assert response.status_code == 500
        assert "unknown task" in response.json()["error"]


def test_fire_passes_the_payload_and_env_and_runs_dependents(start):
    handler = CronHandler()
    handler.add("first", Task(lambda ctx: [ctx.trigger.payload, ctx.env], keep_result=True))
    handler.add("then", Task(lambda: object(), after=["first"], keep_result=True))
    client = start(handler, env="live")
    runs = client.post("/tasks/first/fire", json={"n": 1}).json()["runs"]
    assert [(r["task"], r["result"]) for r in runs] == [
        ("first", [{"n": 1}, "live"]),
        ("then", None),
    ]
    assert client.post("/tasks/first/fire").json()["runs"][0]["result"] == [None, "live"]


@pytest.mark.parametrize("path", ["/tick", "/fire?task=log_in"])
def test_a_result_for_a_dependent_is_in_no_reply(path):
    app = app_of(
        log_in=Task(lambda: {"access_token": "hunter2"}, "* * * * *"),
        use=Task(lambda ctx: len(ctx.results["log_in"]), after=["log_in"], keep_result=True),
    )
    response = ask(app, "POST", path)
    assert [run["result"] for run in response.json()["runs"]] == [None, 1]
    assert "hunter2" not in response.text


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("a/b", "/tasks/a/b/fire"),
        ("a/b", "/tasks/a%2Fb/fire"),
        ("x/fire", "/tasks/x/fire/fire"),
        ("<é> 100%?", "/tasks/%3C%C3%A9%3E%20100%25%3F/fire"),
        ("..", "/fire?task=.."),
        ("a\nb", "/fire?task=a%0Ab"),
    ],
)
def test_any_name_can_be_fired(start, name, path):
    response = start(CronHandler({name: Task(nothing)})).post(path)
    assert [run["task"] for run in response.json()["runs"]] == [name]


def test_fire_refuses_bad_requests(start):
    handler = CronHandler({"sync": Task(nothing)}, store=MemoryStore())
    client = start(handler, max_body=10_000)
    missing = client.post("/tasks/synk/fire")
    assert missing.status_code == 404
    assert "Did you mean 'sync'" in missing.json()["error"]
    for body in (b"{oops", b"\xff\xfe\xfd", b"[" * 9000):
        assert client.post("/tasks/sync/fire", content=body).status_code == 400
    assert client.post("/tasks/sync/fire", content=b" " * 10_001).status_code == 413
    assert client.get("/tasks/sync/fire").status_code == 405
    assert client.get("/runs").json()["runs"] == []


def test_firing_a_busy_task_is_a_409():
    store = MemoryStore()
    app = app_of(store, t=Task(nothing))

    async def main():
        async with client_of(app, headers=BEARER) as client, acquire_lock(store, "t"):
            return await client.post("/tasks/t/fire")

    response = asyncio.run(main())
    assert (response.status_code, response.json()["runs"][0]["status"]) == (409, "skipped")


def test_tasks():
    app = app_of(
        t=Task(nothing, "30 2 * * *", timezone="Europe/Berlin"), u=Task(nothing, after="t")
    )
    first, second = ask(app, "GET", "/tasks").json()["tasks"]
    assert first == {
        "name": "t",
        "schedule": "30 2 * * *",
        "description": "At 02:30",
        "timezone": "Europe/Berlin",
        "after": [],
        "events": [],
        "next_run": "2027-03-02T02:30:00+01:00",
        "last_run": None,
    }
    assert (second["after"], second["next_run"]) == (["t"], first["next_run"])


def test_runs_are_filtered_and_paged(start):
    tasks = {"a/é": Task(nothing, "0 * * * *"), "b": Task(raising(OSError("x")), "0 * * * *")}
    handler = CronHandler(tasks, store=MemoryStore())
    handler.on("mail", task="c")(nothing)
    client = start(handler)
    for hour in range(3):
        client.get(f"/tick?cron=@hourly&at=2024-01-01T0{hour}:00Z")
    handler.run_sync(Event("mail", "new", id="m1"))

    def runs(**params):
        return client.get("/runs", params=params)

    assert [task for task, _ in ran(runs(task="a/é", status=""))] == ["a/é"] * 3
    assert [run["reason"] for run in runs(status="Failed").json()["runs"]] == ["OSError: x"] * 3
    assert [run["event_id"] for run in runs(source="mail").json()["runs"]] == ["m1"]
    window = runs(task="b", since="2024-01-01T01:00Z", until="2024-01-01T02:00Z")
    assert ran(window) == [("b", "2024-01-01T01:00")]
    pages = [runs(limit=3)]
    while cursor := pages[-1].json()["next_cursor"]:
        pages.append(runs(limit=3, cursor=cursor))
    assert [len(ran(page)) for page in pages] == [3, 3, 1]
    assert [run for page in pages for run in ran(page)] == ran(runs())
    assert runs(limit=7).json()["next_cursor"] is None
    assert client.get("/tasks").json()["tasks"][1]["last_run"]["reason"] == "OSError: x"


@pytest.mark.parametrize(
    "query",
    ["status=ok", "limit=0", "limit=1001", "limit=²", "cursor=x", "since=x", "state=failed"],
)
def test_a_bad_filter_is_a_400(query):
    assert ask(app_of(MemoryStore(), t="0 * * * *"), "GET", f"/runs?{query}").status_code == 400


def test_without_a_store():
    app = app_of(hourly="0 * * * *")
    response = ask(app, "GET", "/runs")
    assert response.status_code == 501
    assert "no store" in response.json()["error"]
    page = ask(app, "GET", "/").text
    assert "has no store" in page
    assert "Every hour" in page


@pytest.mark.programs
def test_a_store_that_is_down(start):
    with redis_server() as server:
        store = RedisStore(server.url, namespace="web")
        client = start(CronHandler({"t": Task(nothing, "* * * * *")}, store=store))
        assert client.post("/tasks/t/fire").status_code == 200
        server.stop()
        for method, path in [("GET", "/tasks"), ("GET", "/runs"), ("POST", "/tasks/t/fire")]:
            response = client.request(method, path)
            assert response.status_code == 503
            assert "unavailable" in response.text.lower()
        page = client.get("/").text
        assert "The store is unavailable" in page
        assert "Every minute" in page


def test_explain():
    app = create_app(CronHandler(timezone="Asia/Tokyo"), token=TOKEN)
    answer = ask(app, "GET", "/explain?cron=0 9 * * MON").json()
    assert answer["description"] == "At 09:00 on Mondays"
    assert answer["next_runs"] == [f"2027-03-{day:02}T09:00:00+09:00" for day in (8, 15, 22)]
    zoned = ask(app, "GET", "/explain?cron=0 12 * * *&timezone=europe/berlin").json()
    assert zoned["next_runs"][0] == "2027-03-01T12:00:00+01:00"
    assert ask(app, "GET", "/explain?cron=0 0 0 1 1 * 2020").json()["next_runs"] == []
    for query in ("cron=*/90 * * * *", "cron=* * * * *&timezone=Mars", ""):
        assert ask(app, "GET", f"/explain?{query}").status_code == 400


def test_a_client_that_hangs_up_loses_no_run(start):
    began, go_on = threading.Event(), threading.Event()

    async def slow():
        began.set()
        await asyncio.to_thread(go_on.wait)

    client = start(CronHandler({"slow": Task(slow, "* * * * *")}, store=MemoryStore()))
    with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
        request = f"GET /tick HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {TOKEN}\r\n\r\n"
        connection.sendall(request.encode())
        assert began.wait(60)
    assert client.get("/runs").json()["runs"][0]["status"] == "running"
    go_on.set()
    wait_until(lambda: client.get("/runs?status=succeeded").json()["runs"], "the run's record")


def test_a_server_that_cancels_the_request_loses_no_run():
    async def slow():
        await asyncio.sleep(60)

    handler = CronHandler({"slow": Task(slow, "* * * * *")}, store=MemoryStore())

    async def main():
        async with client_of(create_app(handler, token=TOKEN), headers=BEARER) as client:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(client.get("/tick"), 1)
        await asyncio.sleep(120)
        return await handler.history()

    assert [run.status for run in run_virtual(main(), START)] == ["succeeded"]


@pytest.mark.parametrize(("seconds", "status"), [(20, "succeeded"), (60, "cancelled")])
def test_shutdown_waits_for_tasks_before_the_users_lifespan_ends(seconds, status):
    handler = CronHandler({"slow": Task(sleeper(seconds))}, store=MemoryStore())
    seen = []

    @asynccontextmanager
    async def lifespan(app):
        yield
        seen.extend(run.status for run in await handler.history())

    async def main():
        app = create_app(handler, token=TOKEN, lifespan=lifespan)
        async with app.router.lifespan_context(app):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(client_of(app, headers=BEARER).post("/fire?task=slow"), 1)

    run_virtual(main(), START)
    assert seen == [status]


def test_a_lifespan_that_never_started_is_pointed_out(start, caplog):
    @asynccontextmanager
    async def lifespan(app):
        yield

    start(CronHandler(), lifespan=lifespan).get("/tasks")
    assert "lifespan" not in caplog.text
    unstarted = create_app(CronHandler(), token=TOKEN, lifespan=lifespan)
    for _ in range(2):
        ask(unstarted, "GET", "/tasks")
    assert caplog.text.count("lifespan was never started") == 1
