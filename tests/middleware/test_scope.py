"""`with_scope`: a context manager around each attempt, where the task itself runs."""

import asyncio
import os
import threading
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import partial

import pytest

from cronroute import (
    CronHandler,
    IsolationError,
    Task,
    TaskTimeout,
    ValidationError,
    with_retry,
    with_scope,
    with_timeout,
)
from tests.support import HOURLY, boom, noop, real, report_of, run_one, sleeper, tick, virtual

current = ContextVar("current", default=None)


@contextmanager
def noting(log, name):
    log.append((f"enter {name}", threading.get_ident()))
    try:
        yield
    except BaseException as error:
        log.append((f"{name} saw {type(error).__name__}", threading.get_ident()))
        raise
    log.append((f"exit {name}", threading.get_ident()))


@pytest.mark.parametrize("sync", [False, True])
@pytest.mark.parametrize("scope_is_outside", [False, True])
@virtual
async def test_it_surrounds_each_attempt_in_the_tasks_thread(scope_is_outside, sync):
    log = []

    def work(ctx):
        log.append(("work", threading.get_ident()))
        assert ctx.attempt == 2

    async def work_on_the_loop(ctx):
        work(ctx)

    stack = [with_scope(partial(noting, log, "a")), with_retry()][:: 1 if scope_is_outside else -1]
    assert (await run_one(work if sync else work_on_the_loop, *stack)).status == "succeeded"
    steps = ["enter a", "work", "a saw AssertionError", "enter a", "work", "exit a"]
    assert [step for step, _ in log] == steps
    for attempt in (log[:3], log[3:]):
        (thread,) = {thread for _, thread in attempt}
        assert (thread != threading.get_ident()) == sync


@virtual
async def test_the_handlers_scope_surrounds_the_tasks():
    log = []
    task = Task(noop, HOURLY, middleware=[with_scope(partial(noting, log, "task"))])
    await CronHandler({"a": task}, middleware=[with_scope(partial(noting, log, "all"))])(tick())
    assert [step for step, _ in log] == ["enter all", "enter task", "exit task", "exit all"]


@asynccontextmanager
async def async_scope():
    await asyncio.sleep(1)
    current.set("inside")
    yield


@virtual
async def test_an_async_scope_is_for_async_tasks_only():
    async def reads():
        return current.get()

    assert (await run_one(reads, with_scope(async_scope))).result == "inside"
    refused = await run_one(current.get, with_scope(async_scope))
    assert isinstance(refused.error, ValidationError)


@virtual
async def test_a_task_behind_a_plain_wrapper_runs_inside_its_scope():
    log = []

    async def work():
        log.append(("work", 0))

    await run_one(lambda: work(), with_scope(partial(noting, log, "a")))
    assert [step for step, _ in log][-3:] == ["enter a", "work", "exit a"]


@virtual
async def test_a_timeout_unwinds_it():
    log = []
    run = await run_one(sleeper(9), with_timeout(1), with_scope(partial(noting, log, "a")))
    assert isinstance(run.error, TaskTimeout)
    assert [step for step, _ in log] == ["enter a", "a saw CancelledError"]


@virtual
async def test_a_scope_can_fail_the_run_or_swallow_its_error():
    @contextmanager
    def fails_to_commit():
        yield
        raise OSError("deadlock")

    assert (await run_one(lambda: 1, with_scope(fails_to_commit))).reason == "OSError: deadlock"
    assert (await run_one(boom, with_scope(partial(suppress, ValueError)))).status == "succeeded"


@contextmanager
def in_this_process():
    token = current.set(os.getpid())
    yield
    current.reset(token)


def reads_scope():
    return current.get(), os.getpid()


async def awaits_scope():
    return reads_scope()


@real
async def test_an_isolated_task_enters_it_in_the_child():
    def isolated(fn, factory):
        return Task(fn, HOURLY, isolate=True, middleware=[with_scope(factory)])

    tasks = {
        "sync": isolated(reads_scope, in_this_process),
        "async": isolated(awaits_scope, in_this_process),
        "lambda": isolated(reads_scope, lambda: nullcontext()),
    }
    report = await report_of(CronHandler(tasks)(tick()))
    for name in ("sync", "async"):
        entered_in, ran_in = report[name].result
        assert entered_in == ran_in != os.getpid()
    assert isinstance(report["lambda"].error, IsolationError)


@pytest.mark.parametrize("factory", [nullcontext(), in_this_process(), "atomic", None])
def test_what_is_no_factory_is_refused(factory):
    with pytest.raises(ValidationError, match="without calling it"):
        with_scope(factory)
