"""The SQL that SQLiteStore and D1Store share.

D1 has no open transactions, takes 100 parameters and allows few queries. So each call is one
fixed batch of statements, whatever its size, and rows travel as JSON.
"""

import json
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from cronroute.stores.protocol import Change, Scan

Statement = tuple[str, list[str]]  # the text and its parameters
Rows = Sequence[Sequence[Any]]

_LONGEST_PARAMETER = 1_000_000  # D1 refuses text over 2 MB
_NOW = "(julianday('now') - 2440587.5) * 86400"
_ALIVE = f"(expires IS NULL OR expires > {_NOW})"
_PURGE: Statement = (f"DELETE FROM cronroute WHERE expires <= {_NOW}", [])
_CREATE: list[Statement] = [
    (
        "CREATE TABLE IF NOT EXISTS cronroute"
        " (key TEXT PRIMARY KEY, value TEXT NOT NULL, expires REAL) WITHOUT ROWID",
        [],
    ),
    (
        "CREATE INDEX IF NOT EXISTS cronroute_expires ON cronroute (expires)"
        " WHERE expires IS NOT NULL",
        [],
    ),
]


class SQLStore(ABC):
    @abstractmethod
    async def _batch(self, statements: list[Statement], *, writes: bool) -> list[Rows]:
        """Run the statements as one transaction, and give the rows of each."""

    async def read(self, keys: Sequence[str]) -> list[str | None]:
        items, parameters = _items(keys)
        query = (
            f"SELECT cronroute.key, cronroute.value FROM {items} CROSS JOIN cronroute"
            f" WHERE cronroute.key = item.value AND {_ALIVE}"
        )
        found = {row[0]: row[1] for row in await self._select([(query, parameters)])}
        return list(map(found.get, keys))

    async def scan(self, scans: Sequence[Scan]) -> list[list[tuple[str, str]]]:
        # LIMIT can't vary by row, so scans share a statement if their limits are near each other.
        alike = defaultdict(list)
        for number, scan in enumerate(scans):
            alike[scan.descending, scan.limit.bit_length()].append(number)
        found: list[list[tuple[str, str]]] = [[] for _ in scans]
        statements = [_scan(scans, numbers) for numbers in alike.values()]
        for number, key, value in await self._select(statements):
            found[int(number)].append((key, value))
        return [
            sorted(rows, reverse=scan.descending)[: scan.limit]
            for scan, rows in zip(scans, found, strict=True)
        ]

    async def write(self, changes: Sequence[Change]) -> list[bool]:
        statements = _write(changes)
        try:
            results = await self._batch(statements, writes=True)
        except Exception as error:
            if not _is_empty_database(error):
                raise
            results = (await self._batch(_CREATE + statements, writes=True))[len(_CREATE) :]
        refused = {number for (number,) in results[1]}
        return [number not in refused for number in range(len(changes))]

    async def _select(self, statements: list[Statement]) -> Rows:
        try:
            results = await self._batch(statements, writes=False) if statements else []
        except Exception as error:
            if not _is_empty_database(error):
                raise
            return []
        return [row for rows in results for row in rows]


def _is_empty_database(error: Exception) -> bool:
    return "no such table: cronroute" in str(error)


def _items(items: Sequence[object]) -> Statement:
    """A FROM clause in which `item.value` is each of `items` in turn."""
    parts = _as_json(items)
    marks = ", ".join(["(?)"] * len(parts))
    return f"(VALUES {marks}) AS part CROSS JOIN json_each(part.column1) AS item", parts


def _as_json(items: Sequence[object]) -> list[str]:
    text = json.dumps(list(items), separators=(",", ":"))
    if len(text) <= _LONGEST_PARAMETER or len(items) == 1:
        return [text]
    size = max(1, len(items) // (len(text) // _LONGEST_PARAMETER + 1))
    return [part for at in range(0, len(items), size) for part in _as_json(items[at : at + size])]


def _field(place: int) -> str:
    return f"json_extract(item.value, '$[{place}]')"


def _scan(scans: Sequence[Scan], numbers: list[int]) -> Statement:
    items, parameters = _items([(n, scans[n].low, scans[n].high) for n in numbers])
    order = "DESC" if scans[numbers[0]].descending else "ASC"
    limit = min(max(scans[number].limit for number in numbers), 2**31)
    query = f"""
        SELECT {_field(0)} AS number, found.key, found.value
        FROM {items} CROSS JOIN cronroute AS found
        WHERE found.key IN (
            SELECT cronroute.key FROM cronroute
            WHERE cronroute.key >= {_field(1)} AND cronroute.key < {_field(2)} AND {_ALIVE}
            ORDER BY cronroute.key {order} LIMIT {limit:d})"""
    return query, parameters


def _write(changes: Sequence[Change]) -> list[Statement]:
    expected, expectations = _items(
        [(n, *row) for n, change in enumerate(changes) for row in change.expect.items()]
    )
    rows, puts = _items(
        [
            (number, key, value, change.ttl.get(key))
            for number, change in enumerate(changes)
            for key, value in change.put.items()
        ]
    )
    # These two ignore expiry, which the first purge has settled, so they always agree.
    refused = f"""
        SELECT {_field(0)} AS number FROM {expected}
        WHERE {_field(2)} IS NOT (
            SELECT cronroute.value FROM cronroute WHERE cronroute.key = {_field(1)})"""
    # A delete is a row that has already expired: the last purge removes it.
    upsert = f"""
        INSERT INTO cronroute (key, value, expires)
        SELECT {_field(1)}, coalesce({_field(2)}, ''),
            CASE WHEN {_field(2)} IS NULL THEN 0 ELSE {_NOW} + {_field(3)} END
        FROM {rows} WHERE {_field(0)} NOT IN ({refused})
        ON CONFLICT (key) DO UPDATE SET value = excluded.value, expires = excluded.expires"""
    return [_PURGE, (refused, expectations), (upsert, puts + expectations), _PURGE]
