"""What a task and its middleware know about their run, and can do with it."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Generator, MutableMapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from cronroute.core.occurrence import NO_RESULT, Background, Occurrence
from cronroute.core.stopping import StopFlag, TimeLimit, pausing
from cronroute.core.triggers import Event, Tick
from cronroute.errors import IsolationError
from cronroute.runtime.arguments import Duration, seconds
from cronroute.runtime.clock import HAS_THREADS, clock
from cronroute.runtime.failures import free_locals, task_log
from cronroute.runtime.tasks import call_on
from cronroute.runtime.text import digest
from cronroute.runtime.user_code import result_of, side_threads, start_in_thread

if TYPE_CHECKING:
    import typing_extensions

    from cronroute.core.ledger import Ticket
    from cronroute.core.node import Node
    from cronroute.core.report import Run
    from cronroute.runtime.places import Place, Places
    from cronroute.runtime.thread_call import ThreadCall

    Env = typing_extensions.TypeVar("Env", default=Any)
else:
    Env = TypeVar("Env")

_NOTHING_TO_PAUSE = nullcontext()


@dataclass(frozen=True, slots=True)
class Lease:
    """The right to a key, which one run has at a time.

    Attributes:
        key: The lock's key: by default, the task's name.
        token: A 64-bit number that only grows for a key. Send it with each write, so that the
            receiver can refuse a holder that froze and woke after losing its lease.
    """

    key: str
    token: int


class Context(Generic[Env]):
    """The `ctx` of one task's run. `Context[MyEnv]` gives `env` a type.

    The handler makes it. To call a task in a unit test, use `cronroute.testing.context()`.

    Attributes:
        task: The task's name.
        scheduled_at: The instant that this run belongs to, in UTC. For an event, when it arrived.
        trigger: The Tick or Event. Both have `source`, `name` and `payload`.
        env: What the caller passed to the handler.
        trace_id: 32 hex digits, shared by the runs of one tick or event.
        attempt: Counts from 1.
        lease: The innermost lease that the run holds, under `store=` or `with_lock`.
        last_success: With a store, the task's latest instant that has succeeded, if that is before
            `scheduled_at`.
        scopes: Factories of context managers, which are entered around the function itself.
        occurrence, node, ticket: For cronroute's own layers: see docs/architecture.md.
    """

    attempt = 1
    lease: Lease | None = None
    last_success: datetime | None = None
    scopes: tuple[Callable[[], Any], ...] = ()
    ticket: Ticket | None = None

    # The rest of `core` shares these, and nothing outside it reads them.
    _retryable = True
    _limits: tuple[TimeLimit, ...] = ()  # those around the code that is running
    _stopped_by: BaseException | None = None
    _was_told_to_stop = False
    _running_in: asyncio.Task[Any] | None = None
    _thread: ThreadCall[Any] | None = None
    _places: Places | None = None
    _place: Place | None = None

    def __init__(self, occurrence: Occurrence, node: Node) -> None:
        self.occurrence = occurrence
        self.node = node
        self.task: str = node.name
        self.scheduled_at: datetime = occurrence.scheduled_at
        self.trigger: Tick | Event = occurrence.trigger
        self.trace_id: str = occurrence.trace_id
        self.env: Env = occurrence.env

    @cached_property
    def schedule_id(self) -> str | None:
        """The id of the stored schedule that this run is for, if any."""
        return self.occurrence.schedule_id

    @cached_property
    def local_time(self) -> datetime:
        """`scheduled_at` in the task's zone. Use this, and not `scheduled_at`, for "today"."""
        return self.scheduled_at.astimezone(self.node.timezone)

    @cached_property
    def results(self) -> dict[str, Any]:
        """What each of its dependencies that succeeded returned, by name."""
        known = self.occurrence.results
        names = (name for name in self.node.after if known.get(name, NO_RESULT) is not NO_RESULT)
        return _Results({name: known[name] for name in names})

    @cached_property
    def runs(self) -> dict[str, Run]:
        """The Run of each dependency that was due with it, however that ended, by name."""
        ended = self.occurrence.runs
        return {name: ended[name] for name in self.node.after if name in ended}

    @cached_property
    def idempotency_key(self) -> str:
        """The same on every replica, attempt and rerun, for one task and one instant or event."""
        return digest(self.task, *self.occurrence.identity)

    @property
    def cancelled(self) -> StopFlag:
        """True once this attempt has timed out, been cancelled or lost its lease.

        Sync code can poll it, or call `ctx.cancelled.wait(seconds)` in place of a sleep.
        """
        flag: StopFlag = vars(self).setdefault("_flag", StopFlag())  # atomic: threads ask too
        if self.stopping:
            flag.set()
        return flag

    @property
    def log(self) -> logging.LoggerAdapter[logging.Logger]:
        """A logger whose records carry `task`, `scheduled_at`, `attempt` and `trace_id`."""
        fields = ("task", "scheduled_at", "attempt", "trace_id")
        return _RunLog(task_log, {name: getattr(self, name) for name in fields})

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
        """Send an event to this handler, and return at once. Sync tasks call it with no `await`.

        The handler's call waits for the event's tasks, and fails if they do.

        Args:
            source, name, payload, id: As for `Event`.
            delay: How long to wait first. The wait is in this process, and doesn't outlive it.

        Raises:
            EmitLoop: Events have emitted events more than 10 deep.
            ValidationError: The event is malformed, or this run's call has already ended.
        """
        event = Event(source, name, payload, id=id)
        self._background().emit(self, event, id is not None, seconds(delay, "delay"))
        return _Done()

    def wait_until(self, work: Awaitable[Any]) -> None:
        """Run `work` in the background. The handler's call waits for it, and fails if it does.

        Raises:
            ValidationError: `work` isn't awaitable, or this run's call has already ended.
        """
        self._background().wait_until(self, work)

    def _background(self) -> Background:
        if "occurrence" not in vars(self) or self.occurrence.background is None:
            raise IsolationError(
                "An isolated task or a reporter can't emit or wait_until: do that in a dependent."
            )
        return self.occurrence.background

    # The rest is for writing middleware.

    @property
    def stopping(self) -> bool:
        """Whether something outside the calling middleware is ending the run, such as a timeout."""
        # Not Task.cancelling(): before Python 3.13, a TaskGroup that fails leaves it raised.
        return self._stopped_by is not None or any(limit.expired for limit in self._limits)

    @property
    def may_retry(self) -> bool:
        """False if the run is `stopping`, or the task has called `no_retry()`."""
        return self._retryable and not self.stopping

    def next_attempt(self) -> bool:
        """Count another attempt. Returns False, and doesn't, while the last one's thread runs."""
        if self._thread and not self._thread.done():
            return False
        if self._thread and not self._thread.cancelled() and (error := self._thread.result()[1]):
            free_locals(error)  # a thread's error is in a cycle with its future
        self.attempt += 1
        vars(self).pop("_flag", None)
        return True

    def time_limit(self, seconds: float) -> AbstractContextManager[None]:
        """A `with` block that is cancelled after `seconds`, and then raises TaskTimeout.

        Unlike `asyncio.timeout`, it doesn't count time spent `waiting()`, and the task can't
        swallow it.
        """
        return TimeLimit(self, seconds)

    def waiting(self) -> AbstractContextManager[None]:
        """A `with` block that counts against no time limit, as the run only awaits its turn."""
        return pausing(self._limits) if self._limits else _NOTHING_TO_PAUSE

    async def to_thread(self, fn: Callable[..., Any], *args: Any) -> Any:
        """Like `asyncio.to_thread`, but a call that hangs never keeps the process alive."""
        if not HAS_THREADS:
            return fn(*args)
        return result_of(await clock().join(start_in_thread(side_threads, partial(fn, *args))))

    def stop(self, error: BaseException) -> None:
        """Cancel the run, which then ends with `error`. Any thread may call it."""
        if self._stopped_by is None:
            self._stopped_by = error
            self.cancelled.set()
            if task := self._running_in:
                call_on(task.get_loop(), self._cancel)

    def _cancel(self) -> None:
        if self._running_in and self._running_in.cancel():
            self._was_told_to_stop = True

    def __repr__(self) -> str:
        return f"<Context {self.task!r} at {self.scheduled_at}, attempt {self.attempt}>"


class _Results(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise KeyError(
            f"No result from {name!r}. Only a task in `after` that has just succeeded gives one."
            " To fire or rerun this task with its dependencies, pass upstream=True. A rerun also"
            " gets results kept by keep_result=True, and an event's redelivery JSON of up to 64 KB."
        )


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
