"""What a task and its middleware know about their run, and can do with it."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable, Generator, MutableMapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar, overload

from cronroute.core.control import RunControl, StopFlag, TimeLimit
from cronroute.core.occurrence import NO_RESULT, Background, TaskSkipped
from cronroute.core.report import Run
from cronroute.core.triggers import Event, Tick
from cronroute.errors import IsolationError
from cronroute.runtime.arguments import Duration, seconds
from cronroute.runtime.clock import clock
from cronroute.runtime.failures import LONGEST_REASON, free_locals, hide_secrets, task_log
from cronroute.runtime.text import digest
from cronroute.runtime.threads import HAS_THREADS
from cronroute.runtime.user_code import result_of, side_threads, start_in_thread

if TYPE_CHECKING:
    import typing_extensions

    Env = typing_extensions.TypeVar("Env", default=Any)
else:
    Env = TypeVar("Env")

T = TypeVar("T")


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
        resumed: Whether this attempt continues a run that another process left between attempts.
        lease: The innermost lease that the run holds, under `store=` or `with_lock`.
        last_success: With a store, the task's latest instant that has succeeded, if that is before
            `scheduled_at`.
        scopes: Factories of context managers, which are entered around the function itself.
    """

    attempt = 1
    resumed = False
    lease: Lease | None = None
    last_success: datetime | None = None
    scopes: tuple[Callable[[], Any], ...] = ()

    def __init__(self, control: RunControl) -> None:
        self._control, occurrence = control, control.occurrence
        self.task: str = control.name
        self.scheduled_at: datetime = occurrence.scheduled_at
        self.trigger: Tick | Event = occurrence.trigger
        self.trace_id: str = occurrence.trace_id
        self.env: Env = occurrence.env

    @cached_property
    def schedule_id(self) -> str | None:
        """The id of the stored schedule that this run is for, if any."""
        return self._control.occurrence.schedule_id

    @cached_property
    def local_time(self) -> datetime:
        """`scheduled_at` in the task's zone. Use this, and not `scheduled_at`, for "today"."""
        return self.scheduled_at.astimezone(self._control.timezone)

    @cached_property
    def results(self) -> Results:
        """What each of its dependencies that succeeded returned, by its name or its function."""
        return Results(self._control.occurrence.results, self._control.dependencies)

    @cached_property
    def runs(self) -> dict[str, Run]:
        """The Run of each dependency that was due with it, however that ended, by name."""
        ended = self._control.occurrence.runs
        return {name: ended[name] for name in self._control.dependencies if name in ended}

    @cached_property
    def idempotency_key(self) -> str:
        """The same on every replica, attempt and rerun, for one task and one instant or event."""
        return digest(self.task, *self._control.occurrence.identity)

    @property
    def cancelled(self) -> StopFlag:
        """True once this attempt has timed out, been cancelled or lost its lease.

        Sync code can poll it, or call `ctx.cancelled.wait(seconds)` in place of a sleep.
        """
        return self._control.stop_flag

    @property
    def log(self) -> logging.LoggerAdapter[logging.Logger]:
        """A logger whose records have task, schedule_id, scheduled_at, attempt and trace_id."""
        fields = ("task", "schedule_id", "scheduled_at", "attempt", "trace_id")
        return _RunLog(task_log, {name: getattr(self, name) for name in fields})

    def no_retry(self) -> None:
        """If this attempt fails, don't try again."""
        self._control.is_retryable = False

    def skip(self, reason: str) -> NoReturn:
        """End the run as skipped, for `reason`. Nothing retries or reports it.

        It raises TaskSkipped, a BaseException, so scopes roll back as they do after an error.
        """
        raise TaskSkipped(hide_secrets(str(reason))[:LONGEST_REASON])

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
        occurrence = getattr(self._control, "occurrence", None)
        background: Background | None = occurrence and occurrence.background
        if background is None:
            raise IsolationError(
                "An isolated task or a reporter can't emit or wait_until: do that in a dependent."
            )
        return background

    # The rest is for writing middleware.

    @property
    def stopping(self) -> bool:
        """Whether something outside the calling middleware is ending the run, such as a timeout."""
        return self._control.is_stopping

    @property
    def may_retry(self) -> bool:
        """False if the run is `stopping`, or the task has called `no_retry()`."""
        return self._control.is_retryable and not self.stopping

    async def wait_to_retry(self, seconds: float, error: Exception) -> None:
        """Wait `seconds` after an attempt that raised `error`. Then call `next_attempt()`.

        Meanwhile the run holds no place, and with a store it can pass to another replica.
        """
        await self._control.wait_to_retry(seconds, error)

    def next_attempt(self) -> bool:
        """Count another attempt, or return False if the last one's thread may yet succeed."""
        control = self._control
        if control.thread_may_succeed:
            return False
        thread, control.thread = control.thread, None
        if thread and not thread.cancelled() and (error := thread.result()[1]):
            free_locals(error)  # a thread's error is in a cycle with its future
        self.attempt, self.resumed = self.attempt + 1, False
        control.reset_stop_flag()
        return True

    def time_limit(self, seconds: float) -> AbstractContextManager[None]:
        """A `with` block that is cancelled after `seconds`, and then raises TaskTimeout.

        Unlike `asyncio.timeout`, it doesn't count time spent `waiting()`, and the task can't
        swallow it.
        """
        return TimeLimit(self._control, seconds)

    def waiting(self) -> AbstractContextManager[None]:
        """A `with` block for awaiting a turn. It holds no place, and no time limit counts it."""
        self._control.release_place()
        return self._control.limits_paused()

    async def to_thread(self, fn: Callable[..., Any], *args: Any) -> Any:
        """Call `fn(*args)` in a thread. If that hangs, it never keeps the process alive."""
        if not HAS_THREADS:
            return fn(*args)
        return result_of(await clock().join(start_in_thread(side_threads, partial(fn, *args))))

    def stop(self, error: BaseException) -> None:
        """Cancel the run, which then ends with `error`. Any thread may call it."""
        self._control.stop(error)

    def __repr__(self) -> str:
        return f"<Context {self.task!r} at {self.scheduled_at}, attempt {self.attempt}>"


CallNext = Callable[[Context[Any]], Awaitable[Any]]
"""A middleware's second argument: it runs the rest of the middleware, and then the task."""

Middleware = Callable[[Context[Any], CallNext], Awaitable[Any]]
"""`async def middleware(ctx, call_next)`, which returns `await call_next(ctx)`."""


def control_of(ctx: Context[Any]) -> RunControl:
    return ctx._control


def detached_context(members: dict[str, Any]) -> Context[Any]:
    """A `ctx` for a child process, with only these members."""
    ctx: Context[Any] = object.__new__(Context)
    vars(ctx).update(members, _control=RunControl())
    return ctx


class Results(dict[str, Any]):
    """`ctx.results`: a dict by task name, which also takes a task's function as the key."""

    def __init__(self, known: dict[str, Any], functions: dict[str, Callable[..., Any]]) -> None:
        super().__init__(
            {n: known[n] for n in functions if known.get(n, NO_RESULT) is not NO_RESULT}
        )
        self._functions = functions

    @overload
    def __getitem__(self, task: Callable[..., Awaitable[T]]) -> T: ...
    @overload
    def __getitem__(self, task: Callable[..., T]) -> T: ...
    @overload
    def __getitem__(self, task: str) -> Any: ...
    def __getitem__(self, task: Any) -> Any:
        if (name := self._name_of(task)) not in self:
            raise KeyError(
                f"No result from {name!r}. Only a task in `after` that has just succeeded gives"
                " one. To fire or rerun this task with its dependencies, pass upstream=True. A"
                " rerun also gets results kept by keep_result=True, and an event's redelivery JSON"
                " of up to 64 KB."
            )
        return super().__getitem__(name)

    def __contains__(self, task: object) -> bool:
        return super().__contains__(self._name_of(task))

    def get(self, task: Any, default: Any = None, /) -> Any:
        return super().get(self._name_of(task), default)

    def _name_of(self, task: Any) -> Any:
        if not callable(task):
            return task
        known_as = task, _qualified_name(task)
        names = (name for name, fn in self._functions.items() if fn in known_as)
        return next(names, getattr(task, "__name__", task))

    def __reduce__(self) -> tuple[Any, ...]:
        # A child process has its own copy of each function, and pickle can't send them all.
        names = {name: _qualified_name(fn) for name, fn in self._functions.items()}
        return Results, (dict(self), names)


def _qualified_name(fn: object) -> str:
    return getattr(fn, "__qualname__", "")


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
