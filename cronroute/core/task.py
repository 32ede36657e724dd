"""A task: a function, when it runs, and what wraps it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from datetime import tzinfo
from typing import Any, Literal, NamedTuple, TypedDict, get_args

from cronroute.core.context import Middleware
from cronroute.core.signature import BY_POSITION, examine, name_of
from cronroute.core.stack import check_stack, is_async
from cronroute.core.triggers import MANUAL, RERUN, Event, Tick, check_name
from cronroute.errors import ValidationError
from cronroute.runtime.arguments import Duration, seconds
from cronroute.schedule import Expression, Schedule, needs_seed, parse_cron, resolve_zone

Function = Callable[..., Any]
Dependency = str | Function
RunIf = Literal["succeeded", "failed", "ended"]

DEFAULT_CATCH_UP = 3600.0


class TaskOptions(TypedDict, total=False):
    """The options of `Task`, which the decorators take too."""

    after: Dependency | Iterable[Dependency]
    middleware: Iterable[Middleware]
    timezone: str | tzinfo | None
    catch_up: Duration | None
    idempotent: bool
    isolate: bool
    run_if: RunIf
    coalesce: bool
    keep_result: bool
    stuck_after: Duration | None


class Listener(NamedTuple):
    """The events that a task runs for. In `name`, a `*` stands for any text."""

    source: str
    name: str
    when: Callable[[Event], object] | None

    @classmethod
    def checked(cls, source: str, name: str, when: Callable[[Event], object] | None) -> Listener:
        if check_name(source, "An event's source") in (Tick.source, MANUAL, RERUN, "*"):
            raise ValidationError(
                f"{source!r} isn't a source to listen to. Give a task a schedule for ticks;"
                " any task can be fired; and each source takes a decorator of its own."
            )
        if when is not None and (not callable(when) or is_async(when)):
            raise ValidationError("when= is a plain function from the event to True or False.")
        return cls(source, check_name(name, "An event's name"), when)


class Task:
    """A function with its schedule and options, to give to a CronHandler.

    Args:
        fn: Any sync or async callable. It gets `ctx` if it has a required parameter.
        schedule: An expression, a list of them, a Schedule or a builder. The task's name is the
            seed for any `H`. With neither a schedule nor `after`, the task runs only when fired.
        after: The names or functions of tasks that must end first. With no schedule, the task runs
            whenever they do.
        middleware: Wraps this task, inside the handler's own.
        timezone: The zone of its schedule and of `ctx.local_time`. The default is the handler's.
        catch_up: How late a missed instant may still run. The default is an hour, or for a task
            with no schedule whatever its dependencies allow. 0 means never.
        idempotent: Whether a run that was lost or cancelled may run again.
        isolate: Whether to run in a child process, which a timeout kills.
        run_if: How its dependencies must have ended: all "succeeded", one "failed", or "ended"
            in any way.
        coalesce: After downtime, whether to run only the latest missed instant. False runs every
            one within `catch_up`, oldest first.
        keep_result: Whether history keeps what it returns, if that is JSON of up to 2 KB.
        stuck_after: With a store, how long an attempt may go on, or a held key keep the task from
            running, before that is reported. The default is the time to its next instant, but from
            15 minutes to a day, and at least its timeout. `math.inf` turns it off.

    Raises:
        InvalidCron: The schedule can't be read.
        ValidationError: The function can't be called as a task, or an option is wrong.

    Example:
        >>> def backup(ctx): ...
        >>> Task(backup, "30 2 * * *", timezone="Europe/Berlin", catch_up="6h")
        Task(backup, 'CRON_TZ=Europe/Berlin 30 2 * * *')
    """

    def __init__(
        self,
        fn: Function,
        schedule: Expression | None = None,
        *,
        after: Dependency | Iterable[Dependency] = (),
        middleware: Iterable[Middleware] = (),
        timezone: str | tzinfo | None = None,
        catch_up: Duration | None = None,
        idempotent: bool = False,
        isolate: bool = False,
        run_if: RunIf = "succeeded",
        coalesce: bool = True,
        keep_result: bool = False,
        stuck_after: Duration | None = None,
    ) -> None:
        self.fn = fn
        self.is_async, self.ctx_parameter = examine(fn)
        self.timezone = None if timezone is None else resolve_zone(timezone)
        self.schedule: Schedule | None = None
        self.as_given = schedule
        self.needs_binding = schedule is not None and needs_seed(schedule)
        """Whether the handler must read `as_given` again, as its name is the seed for `H`."""
        if schedule is not None:
            seed = name_of(fn) if self.needs_binding else None
            self.schedule = parse_cron(schedule, timezone=timezone, seed=seed)
        self.after = _dependencies(after)
        self.middleware = check_stack(middleware)
        self.has_own_catch_up = catch_up is not None
        self.catch_up = DEFAULT_CATCH_UP if catch_up is None else seconds(catch_up, "catch_up")
        self.idempotent = idempotent
        self.isolate = isolate
        self.coalesce = coalesce
        self.keep_result = keep_result
        self.stuck_after: float | None = math.inf if stuck_after == math.inf else None
        if stuck_after is not None and stuck_after != math.inf:
            self.stuck_after = seconds(stuck_after, "stuck_after", allow_zero=False)
        self.listeners: tuple[Listener, ...] = ()
        self.follows = schedule is None  # it is due whenever its dependencies are, if it has any
        self.run_if = run_if
        if run_if != "succeeded" and run_if not in get_args(RunIf):
            raise ValidationError(
                f"run_if is one of {', '.join(get_args(RunIf))}, not {run_if!r:.60}."
            )
        if isolate:
            from cronroute.runtime.child_process import check_isolable

            check_isolable(fn)

    def __repr__(self) -> str:
        return f"Task({name_of(self.fn)}, {self.schedule and str(self.schedule)!r})"

    def call(self, ctx: object) -> Any:
        """Call the function alone, with `ctx` if it takes one."""
        if not self.ctx_parameter:
            return self.fn()
        if self.ctx_parameter == BY_POSITION:
            return self.fn(ctx)
        return self.fn(**{self.ctx_parameter: ctx})


def _dependencies(after: Dependency | Iterable[Dependency]) -> tuple[Dependency, ...]:
    if after == ():
        return ()
    several = isinstance(after, Iterable) and not isinstance(after, str) and not callable(after)
    found: tuple[Any, ...] = tuple(after) if several else (after,)  # type: ignore[arg-type]
    for dependency in found:
        if not isinstance(dependency, str) and not callable(dependency):
            raise ValidationError(f"after= takes task names or functions, not {dependency!r:.60}.")
    return found
