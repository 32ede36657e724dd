"""What must happen when this process forks or ends, even where that skips Python's own hooks."""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from cronroute.runtime.failures import log

T = TypeVar("T")

_fork_hooks: list[Callable[[], object]] = []
_resets: WeakKeyDictionary[Any, Callable[[Any], object]] = WeakKeyDictionary()
_lock = threading.Lock()
_pid = os.getpid()


def after_fork(hook: Callable[[], object]) -> None:
    """Call `hook` once in each forked child, at the latest in its first `notice_fork`."""
    _fork_hooks.append(hook)


def reset_after_fork(owner: T, reset: Callable[[T], object]) -> None:
    """Like `after_fork`, for `reset(owner)`. It doesn't keep `owner` alive."""
    _resets[owner] = reset


def notice_fork() -> None:
    """Call this before relying on a thread, as the parent's threads don't exist in a child."""
    global _pid
    if _pid != os.getpid():
        with _lock:
            if _pid != os.getpid():
                for owner, reset in list(_resets.items()):
                    reset(owner)
                for hook in _fork_hooks:
                    hook()
                _pid = os.getpid()


def is_uwsgi_master() -> bool:
    """Whether this process should start no thread, as uWSGI is going to fork its workers from it.

    uWSGI forks without Python's global lock. If a thread has it just then, the worker never starts.
    """
    uwsgi = sys.modules.get("uwsgi")
    return uwsgi is not None and uwsgi.worker_id() == 0 and uwsgi.masterpid() in (0, os.getpid())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=notice_fork)


_exit_hooks: list[Callable[[], None]] = []


def at_exit(hook: Callable[[], None]) -> Callable[[], None]:
    """Call `hook` at a normal exit, and in `run_exit_hooks`. It must be safe to call twice."""
    _exit_hooks.append(hook)
    return atexit.register(hook)


def run_exit_hooks() -> None:
    """Call this, from any thread, before `os._exit`, which skips `atexit`."""
    for hook in _exit_hooks:
        hook()


# Threads that have outlived their runs. A host that is about to exit or freeze waits for them.
_late_runs: set[Future[Any]] = set()
after_fork(_late_runs.clear)


def note_late(work: Future[Any]) -> None:
    """It is such a thread's end, or the write that puts its record right."""
    _late_runs.add(work)
    work.add_done_callback(_late_runs.discard)


def wait_for_late_runs(seconds: float) -> None:
    """Block until each such thread has ended and been recorded, or for `seconds`."""
    if _late_runs:
        log.warning("waiting up to %.0f s for the threads of timed-out tasks to end", seconds)
    give_up = time.monotonic() + seconds
    while (work := list(_late_runs)) and (left := give_up - time.monotonic()) > 0:
        wait(work, left)
