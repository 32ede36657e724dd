"""`run_if`, for alerts and clean-ups, and what they see in `ctx.runs`."""

import asyncio

import pytest

from cronroute import CronHandler, Event, Task, TickFailed, ValidationError, with_lock, with_timeout
from tests.support import (
    HOURLY,
    Fleet,
    boom,
    elapsed,
    noop,
    own_link,
    report_of,
    sleeper,
    statuses,
    tick,
    until,
    virtual,
)

OK, FAILED, SKIPPED = "succeeded", "failed", "skipped"


async def sees(ctx):
    return {name: run.status for name, run in ctx.runs.items()}, ctx.results, elapsed()


@pytest.mark.parametrize(
    ("run_if", "first", "status"),
    [
        ("succeeded", noop, OK),
        ("succeeded", boom, SKIPPED),
        ("failed", noop, SKIPPED),
        ("failed", boom, OK),
        ("ended", noop, OK),
        ("ended", boom, OK),
    ],
)
@pytest.mark.parametrize("is_direct", [True, False])
@virtual
async def test_it_runs_by_how_its_dependencies_ended(is_direct, run_if, first, status):
    tasks = {
        "first": Task(first, HOURLY),
        "middle": Task(noop, after="first"),
        "fine": Task(noop, HOURLY),
        "last": Task(noop, after=["first" if is_direct else "middle", "fine"], run_if=run_if),
    }
    report = await report_of(CronHandler(tasks)(tick()))
    assert report["last"].status == status
    assert report.ok == (first is noop)


@pytest.mark.parametrize("run_if", ["failed", "ended"])
@virtual
async def test_it_waits_for_every_due_dependency_and_sees_each_run(run_if):
    tasks = {
        "bad": Task(boom, HOURLY),
        "slow": Task(sleeper(9, "rows"), HOURLY),
        "stuck": Task(sleeper(99), HOURLY, middleware=[with_timeout(5)]),
        "not due": Task(noop, "0 3 * * *"),
        "alert": Task(sees, HOURLY, after=["bad", "slow", "stuck", "not due"], run_if=run_if),
    }
    with pytest.raises(TickFailed) as failed:
        await CronHandler(tasks)(tick())
    ended = {"bad": FAILED, "slow": OK, "stuck": FAILED}
    assert failed.value.report["alert"].result == (ended, {"slow": "rows"}, 9)


def reason_and_error(ctx):
    return ctx.runs["bad"].reason, str(ctx.runs["bad"].error)


@pytest.mark.parametrize("isolate", [False, True])
def test_a_thread_or_a_child_process_sees_why_a_dependency_failed(isolate):
    alert = Task(reason_and_error, after="bad", run_if="failed", isolate=isolate)
    report = asyncio.run(report_of(CronHandler({"bad": Task(boom, HOURLY), "a": alert})(tick())))
    reason, error = report["a"].result
    assert reason == "ValueError: boom"
    assert error.endswith("boom")


@virtual
async def test_an_alert_that_had_nothing_to_do_is_no_failure_for_the_next():
    tasks = {
        "work": Task(noop, HOURLY),
        "alert": Task(noop, after="work", run_if="failed"),
        "escalate": Task(noop, after="alert", run_if="failed"),
        "tidy": Task(noop, after="alert", run_if="ended"),
    }
    report = await CronHandler(tasks)(tick())
    assert statuses(report) == {"work": OK, "alert": SKIPPED, "escalate": SKIPPED, "tidy": OK}


@virtual
async def test_a_clean_up_that_succeeds_lets_its_own_dependents_run():
    tasks = {
        "work": Task(boom, HOURLY),
        "tidy": Task(noop, after="work", run_if="ended"),
        "then": Task(noop, after="tidy"),
    }
    report = await report_of(CronHandler(tasks)(tick()))
    assert statuses(report) == {"work": FAILED, "tidy": OK, "then": OK}


def with_clean_ups(schedule=HOURLY, **options):
    fleet = Fleet()
    fleet.add("work", schedule, **options)
    fleet.add("alert", after="work", run_if="failed")
    fleet.add("tidy", after="work", run_if="ended")
    return fleet


@pytest.mark.parametrize("ending", ["stop", "kill"])
@virtual
async def test_neither_runs_after_a_crash_or_a_cancellation(ending):
    fleet = with_clean_ups("1 * * * *", takes=600)
    first = fleet.serve(grace=1)
    await until(minutes=2)
    fleet.serve()
    await getattr(first, ending)()
    await until(minutes=5)
    await fleet.replica().send(tick(minutes=1))
    assert [call.task for call in fleet.calls] == ["work"]


@virtual
async def test_neither_runs_while_its_only_dependency_is_paused():
    fleet = with_clean_ups()
    replica = fleet.replica()
    await replica.handler.pause("work")
    assert set(statuses(await replica.send()).values()) == {SKIPPED}
    assert fleet.calls == []


@virtual
async def test_they_run_for_a_dependency_that_is_not_paused_while_another_is():
    fleet = Fleet()
    fleet.add("paused", HOURLY)
    fleet.add("work", HOURLY, fails=True)
    fleet.add("alert", after=["paused", "work"], run_if="failed")
    fleet.add("tidy", after=["paused", "work"], run_if="ended")
    replica = fleet.replica()
    await replica.handler.pause("paused")
    await replica.send()
    assert sorted(call.task for call in fleet.calls) == ["alert", "tidy", "work"]


@virtual
async def test_neither_runs_when_its_dependencys_lock_went_to_another_replica():
    fleet = with_clean_ups(takes=5, fails=True, middleware=[with_lock(own_link)])
    await asyncio.gather(*(fleet.replica(has_store=False).send(tick()) for _ in range(3)))
    assert sorted(call.task for call in fleet.calls) == ["alert", "tidy", "work"]


@virtual
async def test_each_runs_once_in_a_fleet_and_not_on_a_ticks_retry():
    fleet = with_clean_ups(takes=5, fails=True)
    await asyncio.gather(*(fleet.replica().send(tick()) for _ in range(3)))
    assert not (await fleet.replica().send(tick())).ok
    assert sorted(call.task for call in fleet.calls) == ["alert", "tidy", "work"]


@virtual
async def test_a_clean_up_does_not_run_beside_the_run_that_caused_an_overlap():
    fleet = with_clean_ups("* * * * *", takes=90)
    fleet.serve()
    await until(seconds=170)
    assert [(call.task, call.began) for call in fleet.calls] == [("work", 60), ("tidy", 150)]


@virtual
async def test_they_follow_an_event_and_a_fire():
    handler = CronHandler()
    handler.on("shop", task="work")(boom)
    handler.add("alert", Task(noop, after="work", run_if="failed"))
    for call in (handler(Event("shop", "paid")), handler.fire("work")):
        assert statuses(await report_of(call)) == {"work": FAILED, "alert": OK}


@virtual
async def test_an_alert_can_be_fired_by_hand():
    tasks = {"work": Task(noop, HOURLY), "alert": Task(noop, after="work", run_if="failed")}
    assert statuses(await CronHandler(tasks).fire("alert")) == {"alert": OK}


def test_a_wrong_run_if_is_refused():
    with pytest.raises(ValidationError, match="succeeded, failed, ended"):
        Task(noop, after="a", run_if="always")
    with pytest.raises(ValidationError, match="after="):
        CronHandler({"a": Task(noop, HOURLY, run_if="failed")})
