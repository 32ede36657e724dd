"""What a task and its middleware know about their run."""

from __future__ import annotations

import logging
import threading
from collections.abc import Awaitable, Callable, Generator, MutableMapping
from concurrent.futures import Future
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from cronroute.core.triggers import Event, Tick
from cronroute.fleet.leases import Lease
from cronroute.fleet.rows import digest
from cronroute.runtime.arguments import Duration, seconds
from cronroute.runtime.clock import clock

if TYPE_CHECKING:
    import typing_extensions

    from cronroute.core.dispatch import Dispatch
    from cronroute.core.plan import Job

    Env = typing_extensions.TypeVar("Env", default=Any)
else:
    Env = TypeVar("Env")

UNRECORDED = object()  # a result that an earlier delivery had, and that the store couldn't keep

_task_log = logging.getLogger("cronroute.task")


class Flag(threading.Event):
    """True once it is set. Sync code can poll it, or `wait(seconds)` in place of a sleep."""

    on_set: Callable[[], object] | None = None  # for virtual time

    def set(self) -> None:
        super().set()
        if self.on_set:
            self.on_set()

    def __bool__(self) -> bool:
        return self.is_set()

    def wait(self, timeout: float | None = None) -> bool:
        return clock().wait(self, timeout)


class Results(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise KeyError(
            f"No result from {name!r}. Only a task in `after` that is due now gives one"
            " (and, on an event's redelivery, only if it is JSON of up to 64 KB)."
        )


class Context(Generic[Env]):
    """The `ctx` of one task's run. `Context[MyEnv]` gives `env` a type."""

    attempt = 1
    lease: Lease | None = None
    """The innermost lease that the run holds, under `store=` or `with_lock`."""

    _retryable = True
    _lock_lost = False
    _expired_timeouts = 0  # of those around the code that is running
    _thread: Future[Any] | None = None

    def __init__(self, dispatch: Dispatch, job: Job) -> None:
        self._dispatch = dispatch
        self._job = job
        self.task: str = job.node.name
        self.scheduled_at: datetime = dispatch.scheduled_at
        self.trigger: Tick | Event = dispatch.trigger
        self.trace_id: str = dispatch.trace_id
        self.env: Env = dispatch.env

    @cached_property
    def results(self) -> dict[str, Any]:
        """What each of its dependencies returned, by name."""
        known = self._dispatch.results
        return Results({n: known[n] for n in self._job.after if known[n] is not UNRECORDED})

    @property
    def idempotency_key(self) -> str:
        """The same on every replica and attempt, for one task and one instant or event."""
        if isinstance(self.trigger, Event):
            return digest(self.task, self.trigger.source, self.trigger.id)
        return digest(self.task, int(self.scheduled_at.timestamp()))

    @property
    def cancelled(self) -> Flag:
        """Set when this attempt has timed out, been cancelled or lost its lease."""
        flag: Flag = vars(self).setdefault("_flag", Flag())  # atomic: a thread may ask first
        if self._is_stopping() and not flag.is_set():
            flag.set()
        return flag

    @property
    def log(self) -> logging.LoggerAdapter[logging.Logger]:
        """A logger whose records name the run."""
        fields = ("task", "scheduled_at", "attempt", "trace_id")
        return _RunLog(_task_log, {name: getattr(self, name) for name in fields})

    def no_retry(self) -> None:
        """If this attempt fails, don't try again."""
        self._retryable = False

    def emit(
        self,
        source: str,
        name: str,
        payload: Any = None,
        *,
        delay: Duration = 0,
        id: str | None = None,
    ) -> Awaitable[None]:
        """Send an event to this handler, without waiting for it. The call ends when it has run.

        Sync tasks call it too, with no `await`.
        """
        self._dispatch.follow_ups.emit(self, source, name, payload, id, seconds(delay, "delay"))
        return _Done()

    def wait_until(self, work: Awaitable[Any]) -> None:
        """Run `work` in the background. The call waits for it, and fails if it does."""
        self._dispatch.follow_ups.wait_until(self.task, work)

    def _is_stopping(self) -> bool:
        # Not Task.cancelling(): before Python 3.13, a TaskGroup that fails leaves it raised.
        return self._lock_lost or self._expired_timeouts > 0 or self._dispatch.abandoned

    def _busy_thread(self) -> Future[Any] | None:
        return self._thread if self._thread and not self._thread.done() else None

    def _next_attempt(self) -> None:
        self.attempt += 1
        vars(self).pop("_flag", None)

    def __repr__(self) -> str:
        return f"<Context {self.task!r} at {self.scheduled_at}, attempt {self.attempt}>"


class _Done:
    def __await__(self) -> Generator[None, None, None]:
        yield from ()


class _RunLog(logging.LoggerAdapter[logging.Logger]):
    def process(self, msg: Any, kwargs: MutableMapping[str, Any]) -> tuple[Any, Any]:
        return msg, {**kwargs, "extra": {**(self.extra or {}), **(kwargs.get("extra") or {})}}

    def log(self, level: int, msg: object, *args: Any, **kwargs: Any) -> None:
        name = repr((self.extra or {})["task"])
        kwargs["stacklevel"] = kwargs.get("stacklevel", 1) + 1
        super().log(level, f"{name.replace('%', '%%') if args else name}: {msg}", *args, **kwargs)
