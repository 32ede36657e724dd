"""An occurrence is one reason to run tasks: an instant, an event, a manual fire or a rerun."""

from __future__ import annotations

from asyncio import Task
from collections.abc import Awaitable
from datetime import UTC, datetime, tzinfo
from enum import Enum
from typing import Any, NamedTuple, Protocol

from cronroute.core.report import Report, Run, Status
from cronroute.core.triggers import MANUAL, RERUN, Event, Tick
from cronroute.runtime.failures import explain
from cronroute.runtime.text import new_id

NO_RESULT = object()  # an earlier success whose result wasn't kept


class Once(Enum):
    """When a repeat of an occurrence runs a task again, if there is a store to remember it."""

    PER_INSTANT = "never"
    UNTIL_SUCCESS = "if it hasn't succeeded"
    PER_CALL = "always"


class Outcome(NamedTuple):
    """How a task ends, when its function doesn't decide that by returning or raising."""

    status: Status
    reason: str
    error: BaseException | None = None
    elsewhere: bool = False
    """It is paused, or another run has it. So nothing here should clean up after it."""
    deferred: bool = False
    """It could run if the occurrence came again later."""
    is_echo: bool = False
    """It only explains the report. What happened is on record from before, or is yet to come."""

    @classmethod
    def failure(cls, error: BaseException, prefix: str = "") -> Outcome:
        return cls(Status.FAILED, prefix + explain(error), error)


class Settled(BaseException):
    """Carries an Outcome out through the middleware, to which it is no error."""

    def __init__(self, outcome: Outcome) -> None:
        self.outcome = outcome


class TaskSkipped(Settled):
    """What `ctx.skip` raises. It is a BaseException, which only a unit test should catch.

    Attributes:
        reason: What the task gave as its reason.
    """

    def __init__(self, reason: str) -> None:
        super().__init__(Outcome(Status.SKIPPED, reason))
        self.reason, self.args = reason, (reason,)  # pickle brings it back from a child by these


class Background(Protocol):
    """Runs the work that tasks start with `ctx.emit` and `ctx.wait_until`."""

    def emit(self, ctx: Any, event: Event, has_id: bool, delay: float) -> None: ...

    def wait_until(self, ctx: Any, work: Awaitable[Any]) -> None: ...


class Occurrence:
    """What all the runs of one instant or event share."""

    def __init__(
        self,
        trigger: Tick | Event,
        at: float,
        env: Any,
        once: Once,
        identity: tuple[object, ...],
        trace_id: str | None = None,
    ) -> None:
        self.trigger = trigger
        self.at = at
        self.scheduled_at = datetime.fromtimestamp(at, UTC)
        self.env = env
        self.once = once
        self.identity = identity
        """What makes two occurrences the same. `ctx.idempotency_key` comes from it."""
        self.trace_id = trace_id or new_id()
        self.schedule_id: str | None = None
        self.schedule_task = ""  # the task that the stored schedule was put for
        self.backfill_task = ""  # in a backfill, the task whose success makes it needless
        self.timezone: tzinfo | None = None  # a stored schedule's, which replaces the task's
        self.settled: dict[str, Outcome] = {}
        """Tasks that are reported without being run, such as those that a filter refused."""
        self.results: dict[str, Any] = {}
        """What each task that has succeeded returned."""
        self.runs: dict[str, Run] = {}
        self.report = Report(self.runs)
        self.background: Background | None = None
        self.background_work: dict[str, list[Task[Report]]] = {}
        """By task, the work that it started and the call waits for."""

    @classmethod
    def of_instant(
        cls,
        trigger: Tick | Event,
        instant: int,
        env: Any,
        schedule_id: str | None = None,
        trace_id: str | None = None,
    ) -> Occurrence:
        """For an instant's own tick, or for the event that reruns it."""
        once = Once.PER_INSTANT if isinstance(trigger, Tick) else Once.PER_CALL
        identity = (instant,) if schedule_id is None else (instant, schedule_id)
        occurrence = cls(trigger, instant, env, once, identity, trace_id)
        occurrence.schedule_id = schedule_id
        return occurrence

    @classmethod
    def of_event(
        cls, event: Event, at: float, env: Any, once: Once, trace_id: str | None = None
    ) -> Occurrence:
        return cls(event, at, env, once, (event.source, event.id), trace_id)

    @classmethod
    def of_fire(cls, payload: Any, at: float, env: Any) -> Occurrence:
        return cls.of_event(Event(MANUAL, "fire", payload), at, env, Once.PER_CALL)

    def new_run(
        self,
        task: str,
        status: Status,
        reason: str | None = None,
        error: BaseException | None = None,
    ) -> Run:
        run = Run(
            task, self.scheduled_at, status, reason, None, error, 0, None, None, self.trace_id
        )
        run.schedule_id = self.schedule_id
        if isinstance(trigger := self.trigger, Event):
            run.source, run.event = trigger.source, trigger.name
            run.event_id = None if trigger.source == RERUN else trigger.id
        return run
