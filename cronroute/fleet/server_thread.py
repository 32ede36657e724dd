"""`handler.serve_in_thread()`: serve() for an app that has no event loop."""

import asyncio
import concurrent.futures.thread  # noqa: F401 (see the end of this file)
import os
import threading
from collections.abc import Coroutine
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from cronroute.errors import ValidationError
from cronroute.runtime import gevent, modules
from cronroute.runtime.django import forget_inherited_pools
from cronroute.runtime.failures import log
from cronroute.runtime.process import after_fork, notice_fork
from cronroute.runtime.tasks import call_on

_servers: "set[ServerThread]" = set()  # those whose thread is alive in this process
_current_server: "ContextVar[ServerThread | None]" = ContextVar("cronroute_server", default=None)


class ServerThread:
    """What `handler.serve_in_thread()` returns: a server that runs in a thread of its own.

    It stops at `stop()`, at the end of a `with` block, or when the main thread ends. It belongs
    to the process that started it: a forked child doesn't serve until it starts its own.

    Example:
        >>> from cronroute import CronHandler
        >>> from cronroute.stores import MemoryStore
        >>> with CronHandler(store=MemoryStore()).serve_in_thread() as server:
        ...     server.is_serving
        True
        >>> server.is_serving
        False
    """

    def __init__(self, serving: Coroutine[Any, Any, None]) -> None:
        if modules.importing_for_child:  # an isolated task's process, which only runs that task
            serving.close()
            return
        if gevent.is_patched():
            serving.close()
            raise ValidationError(
                "serve_in_thread() can't work under gevent, which turns threads into greenlets."
                " Run the tasks in a process of their own, with `cronroute run` or"
                " `manage.py cronroute run`. `handler.sync` works here."
            )
        notice_fork()
        self._has_begun = threading.Event()
        self._cancel_once = threading.Lock()  # a second cancellation would end the grace
        self._warn_if_forked_by: int | None = threading.get_ident()
        self._thread = threading.Thread(
            target=asyncio.run, args=[self._serve(serving)], name="cronroute-serve", daemon=True
        )
        self._thread.start()
        self._has_begun.wait()

    @property
    def is_serving(self) -> bool:
        """Whether it still starts runs. False once it is told to stop, and in a forked child."""
        notice_fork()
        return self in _servers and not self._cancel_once.locked()

    def stop(self) -> None:
        """Start nothing new, and wait up to `grace` for the running tasks.

        It is safe to call again, and from any thread. From one of its own tasks, it doesn't wait.
        """
        notice_fork()
        if self in _servers:
            self._begin_to_stop()
            if _current_server.get() is not self:
                self._thread.join()

    def __enter__(self) -> "ServerThread":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    async def _serve(self, serving: Coroutine[Any, Any, None]) -> None:
        _current_server.set(self)
        self._task = asyncio.create_task(serving)
        _servers.add(self)
        await asyncio.sleep(0)  # it has begun to keep time before the caller goes on
        self._has_begun.set()
        try:
            with suppress(asyncio.CancelledError):
                await self._task
        except Exception:
            log.exception("serving has stopped")
        finally:
            _servers.discard(self)

    def _begin_to_stop(self) -> None:
        if self._cancel_once.acquire(blocking=False):
            call_on(self._task.get_loop(), self._task.cancel)


def _stop_all() -> None:
    notice_fork()
    servers = list(_servers)
    for server in servers:  # first, so that their graces run side by side
        server._begin_to_stop()
    for server in servers:
        server.stop()


def _warn_about_fork() -> None:
    """A task may fork as it likes. A fork by the thread that started the server is a surprise."""
    for server in list(_servers):
        if server._warn_if_forked_by == threading.get_ident():
            server._warn_if_forked_by = None
            log.warning(
                "this process forked after serve_in_thread(): it goes on serving, and its children"
                " don't. To serve in gunicorn's workers, call it from post_worker_init."
            )


def _leave_servers_to_the_parent() -> None:
    if _servers:
        _servers.clear()
        forget_inherited_pools()  # the parent's tasks may have opened them


after_fork(_leave_servers_to_the_parent)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_parent=_warn_about_fork)

# Not `atexit`: by then thread pools refuse work, so a running task would fail in its grace at its
# next asyncio.to_thread or DNS look-up. These hooks run earlier, and the latest one first, so the
# import above puts the pools' own hook after this one.
threading._register_atexit(_stop_all)  # type: ignore[attr-defined]
