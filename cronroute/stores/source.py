"""Wherever a store is taken, so is a function from `env` to one."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeGuard

from cronroute.errors import StoreUnavailable, ValidationError
from cronroute.runtime.failures import explain
from cronroute.stores.protocol import Store

StoreSource = Store | Callable[[Any], Store]

simulated_store = ContextVar[Store | None]("cronroute_store", default=None)
"""In a simulation, the store that replaces all of the user's."""

_MEMBERS = ("read", "scan", "write", "keep", "any_loop")
_CHOICES = "MemoryStore(), SQLiteStore(path), PostgresStore(url, ...) or RedisStore(url, ...)"


def _is_store(value: object) -> TypeGuard[Store]:
    return all(hasattr(value, name) for name in _MEMBERS) and not isinstance(value, type)


def check_source(source: StoreSource) -> StoreSource:
    """The source, or ValidationError if it is neither a store nor a function."""
    if _is_store(source) or (callable(source) and not isinstance(source, type)):
        return source
    # Only the type is shown: a URL may hold a password.
    raise ValidationError(
        f"A store is {_CHOICES}, or a function from env to one, not a {type(source).__name__}."
    )


def resolve_store(source: StoreSource, env: Any) -> Store:
    """The store itself. Raises StoreUnavailable if the function that should give it doesn't."""
    if (simulated := simulated_store.get()) is not None:
        return simulated
    if _is_store(source):
        return source
    try:
        store = source(env)  # type: ignore[operator]
    except Exception as error:
        raise StoreUnavailable(
            f"The function that gives the store raised {explain(error)}"
        ) from error
    if not _is_store(store):
        raise StoreUnavailable(
            f"The function that gives the store returned a {type(store).__name__}, not {_CHOICES}."
        )
    return store
