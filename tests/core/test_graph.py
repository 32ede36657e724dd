import asyncio

import pytest

from cronroute import CronHandler, Task, ValidationError
from tests.support import (
    HOURLY,
    MINUTELY,
    boom,
    elapsed,
    noop,
    report_of,
    sleeper,
    statuses,
    tick,
    virtual,
)


async def now():
    return elapsed()


@virtual
async def test_a_task_starts_when_its_own_dependencies_end():
    handler = CronHandler(
        {
            "join": Task(lambda ctx: (round(elapsed()), ctx.results), after=["slow", "next"]),
            "next": Task(now, after="fast"),
            "fast": Task(sleeper(1), HOURLY),
            "slow": Task(sleeper(50, "s"), HOURLY),
        }
    )
    report = await handler(tick(HOURLY))
    assert report["join"].result == (50, {"slow": "s", "next": 1})
    assert list(report) == ["fast", "slow", "next", "join"]


@virtual
async def test_a_failure_skips_only_what_depends_on_it():
    handler = CronHandler(
        {
            "a": Task(boom, HOURLY),
            "b": Task(noop, after=[boom]),
            "c": Task(sleeper(0), after=["b"]),
            "other": Task(sleeper(1), HOURLY),
        }
    )
    report = await report_of(handler(tick()))
    assert statuses(report) == {"a": "failed", "b": "skipped", "c": "skipped", "other": "succeeded"}
    assert report["b"].reason == "its dependency 'a' failed"
    assert report["c"].reason == "its dependency 'b' was skipped"


@virtual
async def test_a_dependency_that_is_not_due_is_not_waited_for():
    handler = CronHandler(
        {
            "hourly": Task(noop, HOURLY),
            "often": Task(lambda ctx: list(ctx.results), MINUTELY, after="hourly"),
            "both": Task(noop, after=["hourly", "often"]),
        }
    )
    assert {n: r.result for n, r in (await handler(tick(minutes=1))).items()} == {"often": []}
    report = await handler(tick())
    assert (list(report), report["often"].result) == (["hourly", "often", "both"], ["hourly"])


@virtual
async def test_a_missing_result_is_explained():
    handler = CronHandler({"a": Task(lambda ctx: ctx.results["typo"], HOURLY)})
    assert "Only a task in `after`" in (await report_of(handler(tick())))["a"].reason


@virtual
async def test_a_chain_of_5000():
    async def add_one(ctx):
        return sum(ctx.results.values()) + 1

    tasks = {f"t{n}": Task(add_one, after=f"t{n - 1}") for n in range(4999, 0, -1)}
    handler = CronHandler({**tasks, "t0": Task(add_one, HOURLY)})
    assert (await handler(tick(HOURLY)))["t4999"].result == 5000


@virtual
async def test_bound_methods_name_their_tasks():
    class Service:
        async def fetch(self):
            return 1

    service = Service()
    tasks = {"a": Task(service.fetch, HOURLY), "b": Task(noop, after=[service.fetch])}
    assert list(await CronHandler(tasks)(tick())) == ["a", "b"]


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        (
            [(a, Task(noop, HOURLY, after=b)) for a, b in ("ac", "ba", "cb")],
            "cycle: a -> b -> c -> a",
        ),
        ([("a", Task(noop, HOURLY, after="a"))], "cycle: a -> a"),
        (
            [("fetch", Task(noop, HOURLY)), ("b", Task(noop, after="fetsh"))],
            "'b' runs after an unknown task.*Did you mean 'fetch'",
        ),
        ([("a", Task(noop, after=boom))], "boom, which isn't a task here"),
        ([("a", Task(noop)), ("b", Task(noop)), ("c", Task(boom, after=noop))], "give a name"),
        ([("a", Task(noop)), ("a", Task(boom))], "Duplicate task name 'a'"),
        ([("a", Task(noop, HOURLY)), ("b", Task(noop, "30 * * * *", after="a"))], "never due"),
        ([("a", Task(noop)), ("b", Task(noop, HOURLY, after="a"))], "never due"),
        (
            [
                ("a", Task(noop, "0 9 * * *", timezone="Asia/Tokyo")),
                ("b", Task(noop, "0 9 * * *")),
                ("c", Task(noop, after=["a", "b"])),
            ],
            "'c' runs after 'a', 'b', never due together",
        ),
    ],
)
def test_a_broken_graph_is_refused(tasks, message):
    with pytest.raises(ValidationError, match=message):
        CronHandler(tasks)
    handler = CronHandler()
    for name, task in tasks:
        handler.add(name, task)
    for check in (handler.validate, lambda: handler.run_sync(tick())):
        with pytest.raises(ValidationError, match=message):
            check()


@virtual
async def test_a_change_that_would_break_the_handler_leaves_it_as_it_was():
    handler = CronHandler({"a": Task(noop, HOURLY), "b": Task(noop, after="a")})
    for name, task in [
        ("a", Task(boom, HOURLY)),
        ("c", Task(boom, after="nobody")),
        ("c", Task(boom, HOURLY, after="c")),
        ("c", Task(boom, "30 * * * *", after="b")),
    ]:
        with pytest.raises(ValidationError):
            handler.add(name, task)
    with pytest.raises(ValidationError, match="while 'b' runs after it"):
        handler.remove("a")
    with pytest.raises(ValidationError, match="no task named 'c'"):
        handler.remove("c")
    assert list(handler.tasks) == list(await handler(tick())) == ["a", "b"]


@virtual
async def test_add_and_remove_take_effect_on_the_next_tick():
    handler = CronHandler({"a": Task(sleeper(5), HOURLY), "b": Task(noop, after="a")})
    running = asyncio.create_task(handler(tick()))
    await asyncio.sleep(1)
    handler.remove("b")
    handler.remove("a")
    handler.add("c", Task(noop, MINUTELY))
    handler.add("d", Task(noop, after="c"))
    assert list(await running) == ["a", "b"]
    assert list(await handler(tick())) == ["c", "d"]


@virtual
async def test_fire_runs_a_task_with_its_scheduleless_dependents():
    handler = CronHandler(
        {
            "a": Task(lambda ctx: (ctx.trigger.source, ctx.trigger.payload, ctx.env), HOURLY),
            "follows": Task(noop, after="a"),
            "scheduled": Task(boom, HOURLY, after="a"),
            "other": Task(boom, HOURLY),
            "join": Task(boom, after=["a", "other"]),
        }
    )
    report = await handler.fire("a", {"id": 1}, env="env")
    assert list(report) == ["a", "follows"]
    assert report["a"].result == ("manual", {"id": 1}, "env")
    with pytest.raises(ValidationError, match="Did you mean 'other'"):
        await handler.fire("othre")
