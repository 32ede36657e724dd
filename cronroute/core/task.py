"""A task: a function, when it runs, and what wraps it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from datetime import tzinfo
from functools import partial
from types import FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

from cronroute.core.triggers import MANUAL, Event, Tick, check_name
from cronroute.errors import ValidationError
from cronroute.middleware.stack import Middleware, check_stack, is_async
from cronroute.runtime.arguments import Duration, seconds
from cronroute.schedule import Schedule, parse_cron
from cronroute.schedule.zones import resolve_zone

if TYPE_CHECKING:
    from cronroute.schedule import Expression

Function = Callable[..., Any]
Dependency = str | Function

DEFAULT_CATCH_UP, AN_HOUR = "1h", 3600.0
BY_POSITION = "*"


class TaskOptions(TypedDict, total=False):
    after: Dependency | Iterable[Dependency]
    middleware: Iterable[Middleware]
    timezone: str | tzinfo | None
    catch_up: Duration
    idempotent: bool
    isolate: bool


class Listener(NamedTuple):
    """The events that a task runs for. In `name`, a `*` stands for any text."""

    source: str
    name: str
    when: Callable[[Event], object] | None

    @classmethod
    def checked(cls, source: str, name: str, when: Callable[[Event], object] | None) -> Listener:
        if check_name(source, "An event's source") in (Tick.source, MANUAL, "*"):
            raise ValidationError(
                f"{source!r} isn't a source to listen to. Give a task a schedule for ticks;"
                " any task can be fired; and each source takes a decorator of its own."
            )
        if when is not None and (not callable(when) or is_async(when)):
            raise ValidationError("when= is a plain function from the event to True or False.")
        return cls(source, check_name(name, "An event's name"), when)


class Task:
    """A sync or async callable with its schedule. It gets `ctx` if it has a required parameter."""

    __slots__ = (
        "after",
        "catch_up",
        "ctx_parameter",
        "fn",
        "idempotent",
        "is_async",
        "isolate",
        "listeners",
        "middleware",
        "schedule",
    )

    def __init__(
        self,
        fn: Function,
        schedule: Expression | None = None,
        *,
        after: Dependency | Iterable[Dependency] = (),
        middleware: Iterable[Middleware] = (),
        timezone: str | tzinfo | None = None,
        catch_up: Duration = DEFAULT_CATCH_UP,
        idempotent: bool = False,
        isolate: bool = False,
    ) -> None:
        self.fn = fn
        self.is_async, self.ctx_parameter = _examine(fn)
        self.schedule: Schedule | None = None
        if schedule is not None:
            self.schedule = parse_cron(schedule, timezone=timezone)
        elif timezone is not None:
            resolve_zone(timezone)
        self.after = _dependencies(after)
        self.middleware = check_stack(middleware)
        self.catch_up = AN_HOUR if catch_up is DEFAULT_CATCH_UP else seconds(catch_up, "catch_up")
        self.idempotent = idempotent
        self.isolate = isolate
        self.listeners: tuple[Listener, ...] = ()
        if isolate:
            from cronroute.core.isolation import check_isolable

            check_isolable(fn)

    def __copy__(self) -> Task:
        twin = object.__new__(Task)
        for name in self.__slots__:
            setattr(twin, name, getattr(self, name))
        return twin

    def __repr__(self) -> str:
        return f"Task({name_of(self.fn)}, {self.schedule and str(self.schedule)!r})"

    def call(self, ctx: object) -> Any:
        if not self.ctx_parameter:
            return self.fn()
        if self.ctx_parameter == BY_POSITION:
            return self.fn(ctx)
        return self.fn(**{self.ctx_parameter: ctx})


def name_of(fn: object) -> str:
    while isinstance(fn, partial):
        fn = fn.func
    return getattr(fn, "__name__", type(fn).__name__)


def _dependencies(after: Dependency | Iterable[Dependency]) -> tuple[Dependency, ...]:
    several = isinstance(after, Iterable) and not isinstance(after, str) and not callable(after)
    found: tuple[Any, ...] = tuple(after) if several else (after,)  # type: ignore[arg-type]
    for dependency in found:
        if not isinstance(dependency, str) and not callable(dependency):
            raise ValidationError(f"after= takes task names or functions, not {dependency!r:.60}.")
    return found


def _examine(fn: Function) -> tuple[bool, str]:
    """Whether it is async, and how it takes `ctx`: not at all, by position, or by this keyword."""
    if type(fn) is FunctionType and not fn.__dict__:  # inspect takes longer than all the rest
        code = fn.__code__
        needed = code.co_argcount - len(fn.__defaults__ or ())
        yields = code.co_flags & (inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR)
        if needed <= 1 and not code.co_kwonlyargcount and not yields:
            return bool(code.co_flags & inspect.CO_COROUTINE), BY_POSITION * needed
    if not callable(fn):
        raise ValidationError(
            f"A task is a function, not {fn!r:.60}. Pass it first, and without calling it."
        )
    if inspect.isgeneratorfunction(fn) or inspect.isasyncgenfunction(fn):
        raise ValidationError(f"{name_of(fn)} has a `yield`, so calling it would run nothing.")
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except ValueError:  # some built-in functions have no signature
        parameters = []
    required = [
        p
        for p in parameters
        if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    if len(required) > 1:
        raise ValidationError(
            f"{name_of(fn)} needs {', '.join(p.name for p in required)}, but a task gets only ctx."
            " Bind the others with functools.partial, or read them from ctx.env."
        )
    if not required:
        return is_async(fn), ""
    (only,) = required
    return is_async(fn), only.name if only.kind is only.KEYWORD_ONLY else BY_POSITION
