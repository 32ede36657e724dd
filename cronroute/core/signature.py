"""Works out whether a function can be a task, and how it takes `ctx`."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from types import NoneType, SimpleNamespace, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from cronroute.core.context import Context
from cronroute.core.stack import is_async
from cronroute.errors import ValidationError

BY_POSITION = "*"


def name_of(fn: object) -> str:
    while isinstance(fn, partial):
        fn = fn.func
    return getattr(fn, "__name__", type(fn).__name__)


def examine(fn: Callable[..., Any]) -> tuple[bool, str]:
    """Whether it is async, and how it takes `ctx`. Raises ValidationError if it can't be a task."""
    # One function often serves thousands of tasks, and `inspect` would be most of their cost.
    return (_examine_function if inspect.isfunction(fn) else _examine)(fn)


def _examine(fn: Callable[..., Any]) -> tuple[bool, str]:
    parameter = _context_parameter(fn)
    return is_async(fn), parameter


_examine_function = lru_cache(16)(_examine)


def _context_parameter(fn: Callable[..., Any]) -> str:
    """How it takes `ctx`: BY_POSITION, by the keyword that is returned, or not at all ("")."""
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
    if not required:
        return ""
    first = required[0]
    if len(required) > 1:
        needs = ", ".join(p.name for p in required)
    elif not _may_be_context(_annotation(first, fn)):
        needs = str(first)
    else:
        return first.name if first.kind is first.KEYWORD_ONLY else BY_POSITION
    raise ValidationError(
        f"{name_of(fn)} needs {needs}, but a task gets only ctx."
        " Bind other arguments with functools.partial, or read them from ctx.env."
    )


def _annotation(parameter: inspect.Parameter, fn: Any) -> Any:
    if parameter.annotation is parameter.empty:
        return Any
    while isinstance(fn, partial):
        fn = fn.func
    names = getattr(inspect.unwrap(fn), "__globals__", {})
    with suppress(Exception):  # it may name what is imported only for type checkers
        annotated = SimpleNamespace(__annotations__={"it": parameter.annotation})
        return get_type_hints(annotated, names)["it"]
    return Any


def _may_be_context(annotation: Any) -> bool:
    origin = get_origin(annotation)
    if origin in (Union, UnionType):
        return any(_may_be_context(each) for each in get_args(annotation) if each is not NoneType)
    if origin is Annotated:
        return _may_be_context(get_args(annotation)[0])
    kind = origin or annotation
    if kind is Any or not isinstance(kind, type) or getattr(kind, "_is_protocol", False):
        return True
    return issubclass(Context, kind) or issubclass(kind, Context)
