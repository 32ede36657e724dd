"""Daemon threads: unlike the standard pool's, a stuck one never keeps the process alive."""

import asyncio
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache, partial
from typing import Any, TypeVar

from cronroute.runtime import gevent
from cronroute.runtime.process import after_fork, is_uwsgi_master, notice_fork, reset_after_fork
from cronroute.runtime.tasks import call_on

T = TypeVar("T")

HAS_THREADS = sys.platform not in ("emscripten", "wasi")
IDLE_SECONDS = 10


class Threads:
    """A pool that grows only while work is waiting, up to `limit`, and shrinks when idle."""

    def __init__(self, limit: float = float("inf")) -> None:
        self._limit = limit
        self._reset()
        reset_after_fork(self, Threads._reset)

    def _reset(self) -> None:
        self._changed = threading.Condition(threading.Lock())
        self._jobs: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._size = self._busy = 0

    def submit(self, fn: Callable[..., T], *args: Any) -> Future[T]:
        notice_fork()
        job: Future[T] = Future()
        with self._changed:
            self._jobs.append((job, partial(fn, *args)))
            needs_thread = self._size < min(self._limit, self._busy + len(self._jobs))
            self._size += needs_thread
            self._changed.notify()
        try:  # not under the lock: with gevent, this switches to the new worker, which takes it
            if needs_thread:
                threading.Thread(target=self._work, name="cronroute", daemon=True).start()
        except RuntimeError:  # the system allows no more threads, so any others do the work
            with self._changed:
                self._size -= 1
            if not self._size and job.cancel():
                raise
        return job

    async def run(self, fn: Callable[..., T], *args: Any) -> T:
        """Call `fn` in a thread, unless cancelled before one is free."""
        if not HAS_THREADS or is_uwsgi_master():
            return fn(*args)
        job = self.submit(fn, *args)
        try:
            return await join(job)
        finally:
            job.cancel()

    def _work(self) -> None:
        with self._changed:
            while self._changed.wait_for(self._jobs.__len__, IDLE_SECONDS):
                self._busy += 1
                self._run_unlocked(*self._jobs.popleft())
                self._busy -= 1
            self._size -= 1

    def _run_unlocked(self, job: Future[T], call: Callable[[], T]) -> None:
        self._changed.release()
        try:
            run_into(job, call)
        finally:
            self._changed.acquire()


def run_into(job: Future[T], call: Callable[[], T]) -> None:
    """Make the call in this thread, unless `job` has been cancelled, and give `job` its outcome."""
    if job.set_running_or_notify_cancel():
        try:
            job.set_result(call())
        except BaseException as error:
            job.set_exception(error)


def join(job: Future[T]) -> "asyncio.Future[T]":
    """Like `asyncio.wrap_future`, but jobs that end together wake the loop once, not once each.

    That halves what a sync task costs.
    """
    joined: asyncio.Future[T] = asyncio.get_running_loop().create_future()
    job.add_done_callback(partial(_queue_result, joined))
    return joined


def _queue_result(joined: "asyncio.Future[T]", job: Future[T]) -> None:
    if joined.cancelled():
        return
    loop = joined.get_loop()
    with _results_lock:
        (jobs := _results.setdefault(loop, [])).append((joined, job))
        is_first = len(jobs) == 1
    if is_first and not call_on(loop, _deliver_results, loop):
        del _results[loop]


def _deliver_results(loop: asyncio.AbstractEventLoop) -> None:
    with _results_lock:
        jobs = _results.pop(loop)
    for joined, job in jobs:
        if joined.cancelled() or job.cancelled():
            joined.cancel()
        elif (error := job.exception()) is not None:
            joined.set_exception(error)
        else:
            joined.set_result(job.result())


def background_loop() -> asyncio.AbstractEventLoop:
    """An event loop in a thread of its own, which no task can block."""
    notice_fork()
    with _starting_loop:
        return _start_loop()


@cache
def _start_loop() -> asyncio.AbstractEventLoop:
    if gevent.is_patched():
        return gevent.start_loop_in_real_thread()
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="cronroute-leases", daemon=True).start()
    return loop


def _reset_after_fork() -> None:
    global _starting_loop, _results_lock
    _starting_loop, _results_lock = threading.Lock(), threading.RLock()
    _start_loop.cache_clear()


_starting_loop = threading.Lock()
_results_lock = threading.RLock()  # the garbage collector may cancel a job while it is held
_results: dict[asyncio.AbstractEventLoop, list[tuple["asyncio.Future[Any]", Future[Any]]]] = {}
after_fork(_reset_after_fork)
