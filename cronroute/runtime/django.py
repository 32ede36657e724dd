"""Looks after Django's database connections for a task, as Django itself does for a request.

Nothing here loads Django: each function does nothing unless the app has already done so.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from os import environ
from typing import Any, TypeVar

T = TypeVar("T")

_inherited_pools: list[Any] = []


def call_with_connections(work: Callable[[], T]) -> T:
    """Call `work` in a worker thread, so that it gets working connections and gives them back."""
    _check_pools_on_first_use()
    try:
        return work()
    finally:
        _give_back_connections()


async def recover_async_connection(error: BaseException) -> None:
    """After an async task has raised `error`, replace the ORM's connection if that is broken.

    Async queries share one thread, whose connection Django never checks outside a request.
    """
    db = _configured_db()
    if db and isinstance(error, db.InterfaceError | db.OperationalError):
        await import_module("asgiref.sync").sync_to_async(_drop_broken_connections)(db)


def settings_module() -> str | None:
    """The settings that Django was set up with here, to pass to `set_up` in a child process."""
    apps = getattr(sys.modules.get("django.apps"), "apps", None)
    return sys.modules["django.conf"].settings.SETTINGS_MODULE if apps and apps.ready else None


def set_up(settings: str | None) -> None:
    """Set Django up in an isolated task's process, so that its module can import models."""
    if settings:
        environ["DJANGO_SETTINGS_MODULE"] = settings
        import_module("django").setup()


def forget_inherited_pools() -> None:
    """In a forked child, leave the parent's pooled connections to the parent."""
    if backend := sys.modules.get("django.db.backends.postgresql.base"):
        # Django's close_pool() would end the parent's connections, and so might collecting them.
        pools = getattr(getattr(backend, "DatabaseWrapper", None), "_connection_pools", {})
        _inherited_pools.extend(pools.values())
        pools.clear()


def _configured_db() -> Any:
    """The module `django.db`, or None if no connection can have been opened yet."""
    db = sys.modules.get("django.db")
    is_imported = hasattr(db, "connections")  # another thread may be half-way through importing it
    return db if is_imported and sys.modules["django.conf"].settings.configured else None


def _check_pools_on_first_use() -> None:
    """A pool keeps the connections that a restart has broken, and would hand them out.

    The check waits for the first query, so a task that makes none never waits for a database.
    """
    if db := _configured_db():
        for alias, settings in db.connections.settings.items():
            if settings["OPTIONS"].get("pool") and db.connections[alias].vendor == "postgresql":
                connection = db.connections[alias]
                connection.get_new_connection = partial(_borrow_working_connection, connection)


def _borrow_working_connection(connection: Any, parameters: dict[str, Any]) -> Any:
    pool, borrow = connection.pool, type(connection).get_new_connection
    if connection.settings_dict["CONN_HEALTH_CHECKS"]:
        # A pool that checks for itself sleeps after each broken connection, and longer each time.
        pool.open()
        try:
            pool.putconn(pool.getconn(timeout=0.1))
        except connection.Database.Error:
            pool.check()  # only now, as each call grows the pool in psycopg-pool 3.2.4 to 3.3.3
        return borrow(connection, parameters)
    while True:
        borrowed = borrow(connection, parameters)
        try:
            pool.check_connection(borrowed)
            return borrowed
        except connection.Database.Error:
            borrowed.close()
            pool.putconn(borrowed)  # the pool replaces it


def _give_back_connections() -> None:
    """Whatever CONN_MAX_AGE says: this thread may idle or end, and nothing would close them."""
    if db := _configured_db():
        for connection in db.connections.all(initialized_only=True):
            with suppress(db.Error):  # the task's own outcome is what counts
                connection.close()
            # The thread's next task gets a new one, with no open `atomic` block or query log.
            del db.connections[connection.alias]


def _drop_broken_connections(db: Any) -> None:
    for connection in db.connections.all(initialized_only=True):
        if connection.connection is not None and not connection.is_usable():
            with suppress(db.Error):
                connection.close()
    _check_pools_on_first_use()
