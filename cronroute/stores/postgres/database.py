"""Borrows a connection, and runs one query on it within a time limit."""

import json
import os
import selectors
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg import pq
from psycopg.pq.abc import PGconn, PGresult
from psycopg_pool import ConnectionPool

from cronroute.errors import StoreUnavailable
from cronroute.stores.postgres.settings import describe, pool_arguments
from cronroute.stores.protocol import CALL_LIMIT

_REPLY_LIMIT = CALL_LIMIT - 0.5
_POOL_LIMIT = CALL_LIMIT - 2
_UNDEFINED_TABLE = psycopg.errors.UndefinedTable.sqlstate

Pools = dict[int, ConnectionPool[Any]]  # by process id


class Database:
    """One database, reached through the user's pool or through one that it opens on first use."""

    def __init__(self, url_or_pool: object, connections: int) -> None:
        self._arguments = pool_arguments(url_or_pool)
        self._connections = connections
        self.name = describe(self._arguments)
        # A forked child opens a pool of its own, and never touches the sockets it inherited.
        self._given: Pools = {}
        self._opened: Pools = {}
        if isinstance(url_or_pool, ConnectionPool):
            self._given[os.getpid()] = url_or_pool
        self._in_doubt = True  # whether the server is yet to answer, since the start or a failure
        weakref.finalize(self, _close, self._opened)

    def close(self) -> None:
        _close(self._opened)

    def run(
        self, query: str, arguments: dict[str, str], on_sent: Callable[[], object]
    ) -> list[Any] | None:
        """Return the JSON that the query selects, or None if its table doesn't exist."""
        try:
            with self._connection() as connection:
                return _answer(_exchange(connection, _bind(connection, query, arguments), on_sent))
        except (psycopg.Error, OSError) as error:
            self._in_doubt = True
            problem = " ".join(str(error).split())
        raise StoreUnavailable(f"Can't use PostgreSQL at {self.name}. {problem}")

    @contextmanager
    def _connection(self) -> Iterator[PGconn]:
        while True:
            pool = self._given.get(os.getpid()) or self._own_pool()
            connection = pool.getconn(_POOL_LIMIT)
            try:
                # An idle connection has nothing to read, unless the server has hung up.
                if not _is_ready(connection.pgconn, selectors.EVENT_READ, 0):
                    yield connection.pgconn
                    return
                connection.close()
                self._in_doubt = True
            except BaseException:
                connection.close()  # it may be in mid-query, or to a primary that was demoted
                raise
            finally:
                pool.putconn(connection)

    def _own_pool(self) -> ConnectionPool[Any]:
        if self._in_doubt:
            # A pool connects in the background and only reports a timeout. Connecting here fails
            # at once and with the reason, such as a wrong password.
            conninfo, kwargs = (_value(self._arguments[name]) for name in ("conninfo", "kwargs"))
            self._arguments["connection_class"].connect(conninfo, **kwargs).close()
            self._in_doubt = False
        pool = self._opened.get(os.getpid()) or self._opened.setdefault(
            os.getpid(),
            ConnectionPool(
                **self._arguments,
                name="cronroute",
                min_size=0,
                max_size=self._connections,
                num_workers=1,
                reconnect_timeout=0,  # no backing off: the next call tries again
                open=False,
            ),
        )
        pool.open()
        return pool


def _value(setting: Any) -> Any:
    """A pool's settings may be functions, for passwords that rotate."""
    return setting() if callable(setting) else setting


def _close(pools: Pools) -> None:
    if pool := pools.pop(os.getpid(), None):
        pool.close()


def _bind(connection: PGconn, query: str, arguments: dict[str, str]) -> bytes:
    """Put the arguments in as literals: a message of several statements can't have parameters."""
    quote = pq.Escaping(connection).escape_literal
    return query.encode() % {
        name.encode(): quote(value.encode()) for name, value in arguments.items()
    }


def _exchange(connection: PGconn, message: bytes, on_sent: Callable[[], object]) -> list[PGresult]:
    """Send a message and collect its results.

    A cursor would wait for ever on a server that has gone silent, and would open a transaction of
    its own on a pool that isn't in autocommit mode.
    """
    deadline = time.monotonic() + _REPLY_LIMIT

    def wait_for(events: int) -> None:
        if not _is_ready(connection, events, deadline - time.monotonic()):
            raise TimeoutError("No reply came.")
        connection.consume_input()

    connection.send_query(message)
    while connection.flush():
        wait_for(selectors.EVENT_READ | selectors.EVENT_WRITE)
    on_sent()
    results: list[PGresult] = []
    while True:
        while connection.is_busy():
            wait_for(selectors.EVENT_READ)
        if (result := connection.get_result()) is None:
            return results
        results.append(result)


def _is_ready(connection: PGconn, events: int, timeout: float) -> bool:
    with selectors.DefaultSelector() as selector:
        selector.register(connection.socket, events)
        return bool(selector.select(timeout))


def _answer(results: list[PGresult]) -> list[Any] | None:
    answer: list[Any] = []
    for result in results:
        if result.status == pq.ExecStatus.FATAL_ERROR:
            error = psycopg.errors.error_from_result(result)
            if error.sqlstate == _UNDEFINED_TABLE:
                return None
            # The full text would quote the query, and so the rows.
            raise psycopg.OperationalError(error.diag.message_primary or str(error))
        if result.ntuples:
            answer = json.loads(result.get_value(0, 0) or b"[]")
    return answer
