"""A store in one PostgreSQL table."""

from collections.abc import Sequence
from typing import Any

from cronroute.errors import MissingDependency, StoreUnavailable, ValidationError
from cronroute.runtime.arguments import count
from cronroute.runtime.text import to_json
from cronroute.stores.postgres import queries
from cronroute.stores.postgres.app_connection import AppConnections
from cronroute.stores.protocol import DEFAULT_KEEP, Change, Scan
from cronroute.stores.server import Requests, escape_namespace

_CONNECTIONS = 4  # the fleet makes three calls at once, and renews its leases beside them
_LONGEST_NAMESPACE = 100  # it is part of an index entry, whose size PostgreSQL limits


class PostgresStore:
    """A store in PostgreSQL 13 or later, for replicas on any number of machines.

    It works from any thread or event loop, after a fork, and behind PgBouncer in transaction mode.
    Making one connects to nothing. It needs the `postgres` extra.

    Args:
        url_or_pool: A `postgresql://` URL, a libpq connection string, or a pool from psycopg_pool.
            With a URL, the store opens up to four connections of its own.
        namespace: Your app's name. Its replicas share it, and no other app on the database uses it.
        keep: How many runs to keep in each task's history.
        create: Whether the first write may create the table `cronroute`. With False the store
            runs no DDL, and you create the table with the SQL in docs/stores.md.

    Raises:
        ValidationError: An argument can't be used. The message never shows a password.
        MissingDependency: psycopg or its pool isn't installed.

    Example:
        >>> PostgresStore("postgresql://app:secret@db/shop", namespace="shop")
        PostgresStore('postgresql://db/shop', namespace='shop')
    """

    any_loop = True

    def __init__(
        self, url_or_pool: object, *, namespace: str, keep: int = DEFAULT_KEEP, create: bool = True
    ) -> None:
        self._prefix = escape_namespace(namespace, "database") + "/"
        if len(namespace) > _LONGEST_NAMESPACE:
            raise ValidationError(f"namespace can have at most {_LONGEST_NAMESPACE} characters.")
        self.namespace = namespace
        self.keep = count(keep, "keep")
        self._create = create
        try:
            from cronroute.stores.postgres.database import Database
        except ImportError as error:
            raise MissingDependency(
                "PostgresStore needs psycopg 3 and its pool. Install cronroute with its `postgres`"
                ' extra: pip install ".[postgres]" in a clone.'
            ) from error
        self._database = Database(url_or_pool)
        self._requests = Requests(_CONNECTIONS, self._database.reconnect)
        self._app_connections = AppConnections(repr(self), self._run_on_table)

    def __repr__(self) -> str:
        return f"PostgresStore({self._database.settings.name!r}, namespace={self.namespace!r})"

    @property
    def call_limit(self) -> float:
        """The seconds that a call may take, which allow for `connect_timeout` at each host."""
        return self._database.settings.call_limit

    def close(self) -> None:
        """Close the store's own connections, but not a pool that you gave it.

        A later call connects again.
        """
        self._database.close()

    async def read(self, keys: Sequence[str]) -> list[str | None]:
        """Return the value of each of `keys`, or None. See `Store.read`."""
        if not keys:
            return []
        values = await self._run(queries.READ, keys=queries.text_array(keys))
        return values or [None] * len(keys)

    async def scan(self, scans: Sequence[Scan]) -> list[list[tuple[str, str]]]:
        """Return the rows that each of `scans` asks for. See `Store.scan`."""
        if not scans:
            return []
        pages = await self._run(queries.SCAN, **queries.scan_arguments(scans))
        return [list(map(tuple, page)) for page in pages or [[]] * len(scans)]

    async def write(self, changes: Sequence[Change]) -> list[bool]:
        """Make those `changes` whose expectations hold. See `Store.write`."""
        made = [True] * len(changes)
        undecided = {number: each for number, each in enumerate(changes) if each.expect or each.put}
        while undecided:
            refused, overtaken = await self._run_on_table(
                queries.WRITE, **queries.write_arguments(undecided)
            )
            for number in refused:
                made[number] = False
            undecided = {number: changes[number] for number in overtaken}
        return made

    async def insert_in(self, connection: object, rows: Sequence[tuple[str, str]]) -> None:
        """Insert rows inside the app's own transaction. With a sync connection it never suspends.

        Args:
            connection: The app's connection to this store's database. With None, the store uses
                one of its own, and commits.
            rows: Each is the start of a key, and a value. The key gets an ending of 30 hex digits,
                which is unique, and sorts in the order of the calls.

        Raises:
            ValidationError: `connection` is to another database, or isn't a connection.
        """
        items = to_json([(self._prefix, key, value) for key, value in rows])
        if connection is None:
            await self._run_on_table(queries.INSERT, items=items)
        else:
            await self._app_connections.insert(connection, items)

    async def _run_on_table(self, query: str, **arguments: str) -> list[Any]:
        """Return the answer of a query that needs the table, which it creates if it must."""
        while (answer := await self._run(query, **arguments)) is None:
            await self._run(queries.CREATE)
        return answer

    async def _run(self, query: str, **arguments: str) -> list[Any] | None:
        """Return the query's answer, or None if the table is yet to be created."""
        arguments["prefix"] = self._prefix
        answer = await self._requests.make(self._database.run, query, arguments)
        if answer is None and not self._create:
            raise StoreUnavailable(
                f"PostgreSQL at {self._database.settings.name} has no table `cronroute`, and the"
                " store has create=False. Create it with the SQL in docs/stores.md."
            )
        return answer
