"""Runs under Pyodide, in the place of the Workers runtime: see driver.mjs."""

import asyncio
import importlib
import json
import random  # noqa: F401 (the runtime lets it seed itself)
import sys
import time
import traceback
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from types import SimpleNamespace

import _platform
from pyodide.webloop import PyodideFuture
from workers import WorkerEntrypoint
from workers.rpc import python_from_rpc

worker = SimpleNamespace(entrypoint=None, errors=[], calls=0, extra_arguments=(None, None))


def start_up():
    began = time.perf_counter()
    _platform.atTopLevel(lambda: importlib.import_module("entry"))
    return (time.perf_counter() - began) * 1000, set(sys.modules)


START_UP_MS, MODULES_AT_START = start_up()


def new_env():
    """`self.env`, as the SDK wraps it for each invocation."""
    return WorkerEntrypoint(None, _platform.env).env


INVOCATION = ContextVar("invocation", default=None)


@contextmanager
def futures_shared_between_invocations():
    """Lists each time that one invocation waits for, or resolves, a future that another made.

    workerd would hang or cancel such an invocation. Plain Pyodide doesn't mind, so this looks.
    Locks, semaphores, events and queues all wait on a future from `create_future`.
    """
    found, loop = [], asyncio.get_running_loop()

    class Watched(PyodideFuture):
        def note(self):
            if None not in (self.owner, INVOCATION.get()) and self.owner is not INVOCATION.get():
                found.append("".join(traceback.format_stack(limit=6)))

        def __await__(self):
            self.note()
            return super().__await__()

        def add_done_callback(self, *arguments, **options):
            self.note()
            super().add_done_callback(*arguments, **options)

        def set_result(self, result):
            self.note()
            super().set_result(result)

        def set_exception(self, error):
            self.note()
            super().set_exception(error)

    def create_future():
        future = Watched(loop=loop)
        future.owner = INVOCATION.get()
        return future

    loop.create_future = create_future
    try:
        yield found
    finally:
        del loop.create_future


async def invoke(method, argument):
    INVOCATION.set(object())
    try:
        entrypoint = worker.entrypoint(None, _platform.env)
        result = await getattr(entrypoint, method)(
            python_from_rpc(argument), *worker.extra_arguments
        )
        assert result is None
    except Exception as error:
        worker.errors.append(error)
        return repr(error)
    finally:
        worker.calls += 1


async def run(name):
    worker.errors, worker.calls = [], 0
    worker.extra_arguments = None, None
    await _platform.reset()
    try:
        module, _, function = name.partition(".")
        return json.dumps({"result": await getattr(importlib.import_module(module), function)()})
    except BaseException:
        errors = "".join(line for e in worker.errors for line in traceback.format_exception(e))
        return json.dumps({"error": errors + traceback.format_exc()})


async def tick(cron, at):
    """Fire a cron trigger in workerd, and give its outcome."""
    return await _platform.tick(cron, datetime.fromisoformat(at).timestamp() * 1000)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.02)


async def metered(work):
    before = _platform.usage.to_py()
    await work
    used = {name: count - before[name] for name, count in _platform.usage.to_py().items()}
    return {name: count for name, count in used.items() if count}


async def timings():
    """Milliseconds for the example's imports, and for its ticks apart from their waits for D1."""
    import entry

    entry.handler.remove("refresh")
    entry.handler.task("*/15 * * * *", name="nothing")(lambda: None)
    worker.entrypoint = entry.Default
    ticks = []
    for number in range(41):
        controller = _platform.Native.new()
        controller.cron, controller.scheduledTime = "*/15 * * * *", 1.8e12 + number * 900_000
        began, waited = time.perf_counter(), _platform.waited
        assert await invoke("scheduled", controller) is None
        ticks.append((time.perf_counter() - began) * 1000 - (_platform.waited - waited))
    return {"start-up": START_UP_MS, "first tick": ticks[0], "later tick": sorted(ticks[1:])[20]}
