"""Finds a connection, and runs one query on it within a time limit."""

import json
import os
import selectors
import time
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psycopg
from psycopg import Connection, pq
from psycopg.pq.abc import PGconn, PGresult
from psycopg_pool import ConnectionPool

from cronroute.errors import StoreUnavailable
from cronroute.stores.postgres.queries import PREPARED, SET_UP_SESSION
from cronroute.stores.postgres.settings import Settings
from cronroute.stores.protocol import CALL_LIMIT

_REPLY_LIMIT = CALL_LIMIT - 0.5
_POOL_LIMIT = CALL_LIMIT - 2
_IDLE_LIMIT = "7min"  # not a usual gap between ticks, or the two would race
_UNDEFINED_TABLE = psycopg.errors.UndefinedTable.sqlstate


class Database:
    """One database, reached through the user's pool or through connections of its own.

    Its own need no pool: the threads that call it limit their number, and a thread that connects
    for itself learns at once why it can't, where a pool would only time out.
    """

    def __init__(self, url_or_pool: object) -> None:
        self.settings = Settings(url_or_pool)
        # Both are by process id, so a forked child never touches the sockets that it inherited.
        self._idle: dict[int, list[Connection[Any]]] = defaultdict(list)
        self._users_pool: dict[int, ConnectionPool[Any]] = {}
        if isinstance(url_or_pool, ConnectionPool):
            self._users_pool[os.getpid()] = url_or_pool
        # The queries that each connection has prepared. One that mustn't prepare any isn't listed.
        self._prepared = weakref.WeakKeyDictionary[Connection[Any], set[str]]()
        weakref.finalize(self, _close_all, self._idle)

    def close(self) -> None:
        _close_all(self._idle)

    def reconnect(self) -> None:
        """Use only new connections from now on: what silenced one has usually silenced them all."""
        self._users_pool.pop(os.getpid(), None)
        self.close()

    def run(self, query: str, arguments: dict[str, str]) -> list[Any] | None:
        """Return the JSON that the query selects, or None if its table doesn't exist."""
        try:
            connection, give_back = self._working_connection()
            try:
                return self._ask(connection, query, arguments)
            except BaseException:
                connection.close()  # it may be in mid-query, or to a primary that was demoted
                raise
            finally:
                give_back(connection)
        except TimeoutError:
            self.reconnect()
            problem = "No reply came."
        except (psycopg.Error, OSError) as error:
            self.close()
            problem = " ".join(str(error).split())
        raise StoreUnavailable(f"Can't use PostgreSQL at {self.settings.name}. {problem}")

    def _ask(
        self, connection: Connection[Any], query: str, arguments: dict[str, str]
    ) -> list[Any] | None:
        prepared, text = self._prepared.get(connection), query
        if prepared is not None and query in PREPARED:
            text = PREPARED[query].later if query in prepared else PREPARED[query].first_time
        message = _bind(connection.pgconn, text, arguments)
        answer = _answer(_exchange(connection.pgconn, message, _REPLY_LIMIT))
        if prepared is not None and answer is not None:
            prepared.add(query)
        return answer

    def _connect(self) -> Connection[Any]:
        connection = self.settings.connect()
        arguments = {"process": str(connection.info.backend_pid), "idle_limit": _IDLE_LIMIT}
        try:
            message = _bind(connection.pgconn, SET_UP_SESSION, arguments)
            # A pooler may connect to the server only now, so this gets the time for connecting.
            if _answer(_exchange(connection.pgconn, message, self.settings.call_limit)):
                self._prepared[connection] = set()  # the session is its own
        except BaseException:
            connection.close()
            raise
        return connection

    def _working_connection(self) -> tuple[Connection[Any], Callable[[Connection[Any]], None]]:
        """A connection, and the function that takes it back."""
        while True:
            if pool := self._users_pool.get(os.getpid()):
                connection, give_back = pool.getconn(_POOL_LIMIT), pool.putconn
            elif idle := _take_idle(self._idle):
                connection, give_back = idle, self._keep
            else:
                return self._connect(), self._keep
            # An idle connection has nothing to read, unless the server has hung up.
            if not (connection.closed or _is_ready(connection.pgconn, selectors.EVENT_READ, 0)):
                return connection, give_back
            connection.close()
            give_back(connection)

    def _keep(self, conn: Connection[Any]) -> None:
        if not conn.closed:
            self._idle[os.getpid()].append(conn)


def _take_idle(idle: dict[int, list[Connection[Any]]]) -> Connection[Any] | None:
    with suppress(IndexError):  # checking first would race with the other threads
        return idle[os.getpid()].pop()
    return None


def _close_all(idle: dict[int, list[Connection[Any]]]) -> None:
    while connection := _take_idle(idle):
        connection.close()


def _bind(connection: PGconn, query: str, arguments: dict[str, str]) -> bytes:
    """Put the arguments in as literals: a message of several statements can't have parameters."""
    quote = pq.Escaping(connection).escape_literal
    return query.encode() % {
        name.encode(): quote(value.encode()) for name, value in arguments.items()
    }


def _exchange(connection: PGconn, message: bytes, seconds: float) -> list[PGresult]:
    """Send a message and collect its results.

    A cursor would wait for ever on a server that has gone silent, and would open a transaction of
    its own on a pool that isn't in autocommit mode.
    """
    deadline = time.monotonic() + seconds

    def wait_for(events: int) -> None:
        if not _is_ready(connection, events, deadline - time.monotonic()):
            raise TimeoutError
        connection.consume_input()

    connection.send_query(message)
    while connection.flush():
        wait_for(selectors.EVENT_READ | selectors.EVENT_WRITE)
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
