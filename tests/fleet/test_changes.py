"""Tasks that are replaced, removed and restored."""

import asyncio

import pytest

from cronroute import CronHandler, Task, ValidationError
from tests.support import HOURLY, MINUTELY, Fleet, noop, sleeper, statuses, tick, until, virtual

OK = "succeeded"


@pytest.mark.parametrize("how", ["remove and add", "replace"])
@pytest.mark.parametrize("swap_at", [59.9, 60.1])
@virtual
async def test_an_unchanged_task_runs_though_the_loop_is_blocked_across_its_instant(swap_at, how):
    fleet = Fleet()
    fleet.add("a", MINUTELY)
    replica = fleet.serve()
    await until(seconds=59.5)
    time = asyncio.get_running_loop().clock
    time.now = swap_at
    if how == "replace":
        replica.handler.replace("a", fleet.tasks["a"])
    else:
        replica.handler.remove("a")
        time.now = 60.2
        replica.handler.add("a", fleet.tasks["a"])
    time.now = 60.5
    await until(seconds=125)
    assert await fleet.past() == [(1, OK), (2, OK)]


@pytest.mark.parametrize("mode", ["serve", "ticks"])
@virtual
async def test_a_task_that_is_removed_for_a_while_is_not_back_filled(mode):
    fleet = Fleet()
    fleet.add("a", "*/2 * * * *")
    replica = fleet.serve() if mode == "serve" else fleet.replica()
    for minute in range(9):
        await until(minutes=minute)
        if mode == "ticks":
            await replica.send()
        await asyncio.sleep(10)
        if minute == 2:
            replica.handler.remove("a")
        if minute == 6:
            replica.handler.add("a", fleet.tasks["a"])
    assert fleet.ran("a")[-2:] == [2, 8]
    assert fleet.heard == []


@virtual
async def test_a_task_that_a_later_deploy_restores_catches_up_as_after_downtime():
    fleet = Fleet()
    fleet.add("a", "*/10 * * * *")
    task = fleet.tasks["a"]
    for minute, tasks in ((11, {"a": task}), (35, {}), (36, {"a": task})):
        fleet.tasks = tasks
        replica = fleet.serve()
        await until(minutes=minute)
        await replica.stop()
    assert await fleet.past() == [(10, OK), (20, "missed"), (30, OK)]


@virtual
async def test_replace_lets_the_old_run_finish_and_never_overlaps_it():
    fleet = Fleet()
    fleet.add("a", MINUTELY, takes=90)
    fleet.add("b", after="a")
    replica = fleet.serve()
    await until(seconds=70)
    replica.handler.replace("a", Task(sleeper(1, "new"), MINUTELY, keep_result=True))
    await until(seconds=190)
    assert await fleet.past("a") == [(1, OK), (2, "skipped"), (3, OK)]
    assert fleet.ran("b") == [1, 3]
    assert (await replica.handler.history("a"))[0].result == "new"


@virtual
async def test_a_replaced_schedule_holds_from_then_on_for_its_followers_too():
    fleet = Fleet()
    fleet.add("a", "*/2 * * * *")
    fleet.add("b", after="a")
    replica = fleet.serve()
    await until(minutes=3.5)
    fleet.add("a", "*/3 * * * *")
    replica.handler.replace("a", fleet.tasks["a"])
    await until(minutes=9.5)
    assert await fleet.past("a") == await fleet.past("b") == [(2, OK), (6, OK), (9, OK)]
    assert fleet.heard == []


@virtual
async def test_replace_keeps_a_dependent_that_named_the_old_function():
    old = sleeper(0, "old")
    handler = CronHandler()
    handler.add("a", Task(old, HOURLY))
    handler.add("b", Task(lambda ctx: ctx.results["a"], after=old))
    for result in ("new", "newer"):
        handler.replace("a", Task(sleeper(0, result), HOURLY))
        assert (await handler(tick()))["b"].result == result


@pytest.mark.parametrize(
    ("name", "task", "message"),
    [
        ("c", Task(noop, HOURLY), "no task named"),
        ("a", noop, "must be a Task"),
        ("a", Task(noop, HOURLY, after="b"), "cycle"),
        ("a", Task(noop, HOURLY, after="a"), "cycle"),
        ("a", Task(noop, HOURLY, after="c"), "unknown task"),
        ("a", Task(noop, "30 * * * *"), "never due together"),
        ("a", Task(noop, "0,1 * * * *"), "doesn't cover"),
    ],
)
@virtual
async def test_a_replacement_that_cannot_work_changes_nothing(name, task, message):
    tasks = {"a": Task(sleeper(0, "old"), HOURLY), "b": Task(noop, HOURLY, after="a")}
    handler = CronHandler(tasks, driven_by=["*/30 * * * *"])
    with pytest.raises(ValidationError, match=message):
        handler.replace(name, task)
    report = await handler(tick("*/30 * * * *"))
    assert (statuses(report), report["a"].result) == ({"a": OK, "b": OK}, "old")
