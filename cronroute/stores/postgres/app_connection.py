"""Inserts rows through the app's own connection, so that they commit or roll back with its rows.

Every row has a new key. So an insert never waits, and nothing waits for its transaction.
"""

import asyncio
import inspect
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import Any, NamedTuple

from cronroute.errors import ValidationError
from cronroute.runtime.blocking import run_on_shared_loop
from cronroute.runtime.threads import background_loop
from cronroute.stores.postgres.queries import NEW_ROWS

# Classes go by their package and name, so that no library is imported unless the app uses it.
_PSYCOPG = {"psycopg.Connection", "psycopg.AsyncConnection", "psycopg2.connection"}
_SQLALCHEMY = {"sqlalchemy.Connection", "sqlalchemy.AsyncConnection"}
_ASYNC_SESSIONS = {"sqlalchemy.AsyncSession", "sqlalchemy.async_scoped_session"}
_SESSIONS = {"sqlalchemy.Session", "sqlalchemy.scoped_session", *_ASYNC_SESSIONS}
_ASYNC = {"psycopg.AsyncConnection", "sqlalchemy.AsyncConnection", *_ASYNC_SESSIONS}


class Link(NamedTuple):
    """One of the app's connections. `execute` takes SQL and its $1, and says if a row came back."""

    driver_connection: Any
    is_async: bool
    execute: Callable[[str, str], Awaitable[bool]]


async def link_to(connection: Any) -> Link:
    """Raises ValidationError if it isn't a connection to PostgreSQL that can be used here."""
    kinds = {f"{c.__module__.partition('.')[0]}.{c.__name__}" for c in type(connection).__mro__}
    is_async = bool(kinds & _ASYNC)
    if is_async and not asyncio._get_running_loop():
        raise ValidationError("connection= is async: leave out `.sync`, and await the call.")
    if kinds & _PSYCOPG:
        return Link(connection, is_async, partial(_execute_in_psycopg, connection))
    if kinds & _SESSIONS:
        return await link_to(await _outcome(connection.connection()))
    if not kinds & _SQLALCHEMY:
        raise ValidationError(
            "connection= takes a psycopg connection, or a SQLAlchemy connection or session,"
            f" not a {type(connection).__module__}.{type(connection).__name__}."
        )
    if connection.dialect.name != "postgresql":
        raise ValidationError(f"connection= is to {connection.dialect.name}, not to PostgreSQL.")
    pooled = (connection.sync_connection if is_async else connection).connection
    return Link(pooled.driver_connection, is_async, partial(_execute_in_sqlalchemy, connection))


async def _execute_in_psycopg(connection: Any, sql: str, parameter: str) -> bool:
    cursor = connection.cursor()
    try:
        await _outcome(cursor.execute(_with_percent_style(sql), (parameter,)))
        return sql.startswith("SELECT") and bool(await _outcome(cursor.fetchall()))
    finally:
        await _outcome(cursor.close())


async def _execute_in_sqlalchemy(connection: Any, sql: str, parameter: str) -> bool:
    if connection.dialect.paramstyle != "numeric_dollar":
        sql = _with_percent_style(sql)
    result = await _outcome(connection.exec_driver_sql(sql, (parameter,)))
    return bool(result.returns_rows and result.all())


def _with_percent_style(sql: str) -> str:
    return "%s".join(sql.replace("%", "%%").rsplit("$1", 1))


async def _outcome(result: Any) -> Any:
    """A sync library returns the result itself, and its async twin an awaitable."""
    return await result if inspect.isawaitable(result) else result


# Tells a database from all others, even from its own standby or copy. It needs no privilege.
_IDENTITY = "current_database() || (date_part('epoch', pg_postmaster_start_time()) * 1000)::bigint"

# With its schema, as the app's search_path may differ from the store's.
_TABLE_NAME = """
SELECT json_build_array(relnamespace::regnamespace || '.cronroute')
FROM pg_class WHERE oid = 'cronroute'::regclass
"""


class OtherDatabase(ValidationError):
    """The connection is to another database than the store's."""


class AppConnections:
    """Checks that each connection reaches the store's database, and inserts through it."""

    def __init__(self, store: str, run_query: Callable[[str], Coroutine[Any, Any, Any]]) -> None:
        """`store` names it in errors, and `run_query` uses a connection of the store's own."""
        self._store, self._run_query = store, run_query
        self._identity = self._table = ""
        self._checked: weakref.WeakSet[Any] = weakref.WeakSet()

    async def insert(self, connection: object, items: str) -> None:
        link = await link_to(connection)
        if link.driver_connection not in self._checked:
            await self._check(link)
            self._checked.add(link.driver_connection)
        try:
            await link.execute(f"INSERT INTO {self._table} {NEW_ROWS}", items)
        except Exception:
            self._identity = ""  # the table may have been dropped, so look again next time
            self._checked.clear()
            raise

    async def _check(self, link: Link) -> None:
        """An insert into a table that isn't there would abort the app's transaction."""
        is_same_database = f"SELECT 1 WHERE {_IDENTITY} = $1"
        if self._identity and await link.execute(is_same_database, self._identity):
            return
        # This is the first connection, or the server has restarted, or it is the wrong one.
        (identity,) = await self._ask_store(f"SELECT json_build_array({_IDENTITY})", link)
        if not await link.execute(is_same_database, identity):
            raise OtherDatabase(
                f"connection= is to another database than that of {self._store}, so it can't"
                " write to the store. Use one database for both, or leave connection= out."
            )
        (self._table,), self._identity = await self._ask_store(_TABLE_NAME, link), identity

    async def _ask_store(self, query: str, link: Link) -> Any:
        if link.is_async:
            return await self._run_query(query)
        return run_on_shared_loop(self._run_query(query), background_loop())
