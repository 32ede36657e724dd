"""Daemon threads: unlike the standard pool's, a stuck one never keeps the process alive."""

import asyncio
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from functools import cache, partial
from typing import Any, TypeVar

from cronroute.runtime.tasks import call_on

T = TypeVar("T")

IDLE_SECONDS = 10


class Threads:
    """A pool that grows only while work is waiting, up to `limit`, and shrinks when idle."""

    def __init__(self, limit: float = float("inf")) -> None:
        self._limit = limit
        self._reset()
        _pools.add(self)

    def _reset(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._jobs: deque[tuple[Future[Any], Callable[..., Any], tuple[Any, ...]]] = deque()
        self._size = 0
        self._free = 0

    def submit(self, fn: Callable[..., T], *args: Any) -> "Future[T]":
        job: Future[T] = Future()
        with self._changed:
            if not self._jobs:
                self._wake_or_start_worker()
            self._jobs.append((job, fn, args))
        return job

    async def run(self, fn: Callable[..., T], *args: Any) -> T:
        """Call `fn` in a thread. If cancelled before a thread is free, it is never called."""
        job = self.submit(fn, *args)
        try:
            return await join(job)
        finally:
            job.cancel()

    def _wake_or_start_worker(self) -> None:
        # Only one: it wakes the next if work is left, so that quick jobs share a few threads.
        if self._free:
            self._changed.notify()
        elif self._size < self._limit:
            try:
                threading.Thread(target=self._work, name="cronroute", daemon=True).start()
            except RuntimeError:  # the system allows no more threads: the others will do the work
                if not self._size:
                    raise
                return
            self._size += 1
            self._free += 1

    def _work(self) -> None:
        while self._work_once():
            with self._changed:
                self._free += 1

    def _work_once(self) -> bool:
        with self._changed:
            found = self._changed.wait_for(self._jobs.__len__, IDLE_SECONDS)
            self._free -= 1
            if not found:
                self._size -= 1
                return False
            job, fn, args = self._jobs.popleft()
            if self._jobs:
                self._wake_or_start_worker()
        if job.set_running_or_notify_cancel():
            try:
                job.set_result(fn(*args))
            except BaseException as error:
                job.set_exception(error)
        return True


def join(job: "Future[T]") -> "asyncio.Future[T]":
    """Like asyncio.wrap_future, but jobs that end together wake the loop once, not once each."""
    joined: asyncio.Future[T] = asyncio.get_running_loop().create_future()
    job.add_done_callback(partial(_queue_result, joined))
    return joined


def _queue_result(joined: "asyncio.Future[T]", job: "Future[T]") -> None:
    if joined.cancelled():
        return
    loop = joined.get_loop()
    with _finished_lock:
        jobs = _finished.setdefault(loop, [])
        jobs.append((joined, job))
        if len(jobs) > 1:
            return
    if not call_on(loop, _deliver_results, loop):
        del _finished[loop]


def _deliver_results(loop: asyncio.AbstractEventLoop) -> None:
    with _finished_lock:
        jobs = _finished.pop(loop)
    for joined, job in jobs:
        if joined.cancelled():
            continue
        try:
            joined.set_result(job.result())
        except CancelledError:
            joined.cancel()
        except BaseException as error:
            joined.set_exception(error)


@cache
def background_loop() -> asyncio.AbstractEventLoop:
    """An event loop in a thread of its own, which no task can block."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="cronroute-leases", daemon=True).start()
    return loop


def _reset_after_fork() -> None:
    global _finished_lock
    _finished_lock = threading.Lock()
    background_loop.cache_clear()
    for pool in _pools:
        pool._reset()


_finished: "dict[asyncio.AbstractEventLoop, list[tuple[asyncio.Future[Any], Future[Any]]]]" = {}
_finished_lock = threading.Lock()
_pools: "weakref.WeakSet[Threads]" = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)
