"""Three ways for sync code to run a coroutine and wait for its result."""

import asyncio
import sys
import threading
from collections.abc import Coroutine
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

from cronroute.errors import ValidationError
from cronroute.runtime import gevent
from cronroute.runtime.clock import clock
from cronroute.runtime.django import call_with_connections
from cronroute.runtime.user_code import start_through, thread_stand_in

T = TypeVar("T")


def run_on_shared_loop(
    work: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop | None = None
) -> T:
    """For work that never blocks its loop. It sees the caller's context variables."""
    loop = loop or clock().lease_loop()
    if loop is asyncio._get_running_loop():
        raise _refusal(work)
    # Not run_coroutine_threadsafe: under gevent, its future can't be shared between real threads.
    is_done = gevent.CrossThreadEvent() if gevent.is_patched() else threading.Event()
    started: list[asyncio.Task[T]] = []

    def start() -> None:
        started.append(asyncio.create_task(work))
        started[0].add_done_callback(lambda _: is_done.set())

    loop.call_soon_threadsafe(start)
    try:
        is_done.wait()
    except BaseException:
        loop.call_soon_threadsafe(lambda: started[0].cancel())
        raise
    return started[0].result()


def run_on_new_loop(work: Coroutine[Any, Any, T]) -> T:
    """For work that runs the user's tasks, which might block a shared loop."""
    if asyncio._get_running_loop():
        raise _refusal(work)
    if gevent.is_patched() and thread_stand_in.get() is None:
        return copy_context().run(_run_with_greenlets, work)
    if "uwsgi" in sys.modules:  # asyncio.run would replace the SIGINT handler that stops a worker
        with asyncio.Runner() as runner:
            return runner.get_loop().run_until_complete(work)
    return asyncio.run(work)


def _run_with_greenlets(work: Coroutine[Any, Any, T]) -> T:
    """The other greenlets mustn't see a loop, so only the sync tasks run in this thread."""
    spawn = gevent.greenlet_starter()
    thread_stand_in.set(lambda task: start_through(spawn, partial(call_with_connections, task)))
    return run_on_shared_loop(work)


def run_without_loop(work: Coroutine[Any, Any, T]) -> T:
    """For work that must stay on this thread, and awaits nothing but `asyncio.sleep(0)`."""
    try:
        while work.send(None) is None:
            pass
    except StopIteration as end:
        result: T = end.value
        return result
    raise _refusal(work)


def _refusal(work: Coroutine[Any, Any, Any]) -> ValidationError:
    work.close()
    return ValidationError("An event loop is running here: leave out `.sync`, and await the call.")
