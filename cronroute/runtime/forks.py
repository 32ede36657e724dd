"""Resets what a forked child inherits, even where the fork skips Python's hooks, as in uWSGI."""

import os
import sys
import threading
from collections.abc import Callable

_hooks: list[Callable[[], object]] = []
_lock = threading.Lock()
_pid = os.getpid()


def after_fork(hook: Callable[[], object]) -> None:
    """Call `hook` once in each forked child, at the latest in its first `notice_fork`."""
    _hooks.append(hook)


def notice_fork() -> None:
    """Call this before relying on a thread, as the parent's threads don't exist in a child."""
    global _pid
    if _pid != os.getpid():
        with _lock:
            if _pid != os.getpid():
                for hook in _hooks:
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
