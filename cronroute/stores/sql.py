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
NOW = "(julianday('now') - 2440587.5) * 86400"
ALIVE = f"(cronroute.expires IS NULL OR cronroute.expires > {NOW})"
CREATE = [
    "CREATE TABLE IF NOT EXISTS cronroute"
    " (key TEXT PRIMARY KEY, value TEXT NOT NULL, expires REAL) WITHOUT ROWID",
    "CREATE INDEX IF NOT EXISTS cronroute_expires ON cronroute (expires) WHERE expires IS NOT NULL",
]
# The keys of the rows that are first to expire, if they seem to have. Its parameter is how many.
FIRST_EXPIRED = f"SELECT key FROM cronroute WHERE expires <= {NOW} ORDER BY expires LIMIT ?"


class SQLStore(ABC):
    """Reads and scans. Each kind of database makes its own writes."""

    @abstractmethod
    async def _select(self, statements: list[Statement]) -> Rows:
        """Run queries in one transaction, and give all their rows: none if there is no table yet.

        In their text, "{alive}" stands for the condition that a row hasn't expired.
        """

    async def read(self, keys: Sequence[str]) -> list[str | None]:
        """Return the value of each of `keys`, or None. See `Store.read`."""
        items, parameters = each_of(keys)
        query = (
            f"SELECT cronroute.key, cronroute.value FROM {items} CROSS JOIN cronroute"
            " WHERE cronroute.key = item.value AND {alive}"
        )
        found = {row[0]: row[1] for row in await self._select([(query, parameters)])}
        return list(map(found.get, keys))

    async def scan(self, scans: Sequence[Scan]) -> list[list[tuple[str, str]]]:
        """Return the rows that each of `scans` asks for. See `Store.scan`."""
        # LIMIT can't vary by row, so scans share a statement if their limits are near each other.
        alike = defaultdict(list)
        for number, scan in enumerate(scans):
            alike[scan.descending, scan.limit.bit_length()].append(number)
        found: list[list[tuple[str, str]]] = [[] for _ in scans]
        statements = [_scan(scans, numbers) for numbers in alike.values()]
        for number, key, value in await self._select(statements) if scans else ():
            found[int(number)].append((key, value))
        return [
            sorted(rows, reverse=scan.descending)[: scan.limit]
            for scan, rows in zip(scans, found, strict=True)
        ]


def is_table_missing(error: Exception) -> bool:
    return "no such table: cronroute" in str(error)


def each_of(items: Sequence[object]) -> Statement:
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


def field(place: int) -> str:
    """One member of `item.value`, where each item is a tuple."""
    return f"json_extract(item.value, '$[{place}]')"


def _scan(scans: Sequence[Scan], numbers: list[int]) -> Statement:
    items, parameters = each_of([(n, scans[n].low, scans[n].high) for n in numbers])
    order = "DESC" if scans[numbers[0]].descending else "ASC"
    limit = min(max(scans[number].limit for number in numbers), 2**31)
    query = f"""
        SELECT {field(0)} AS number, found.key, found.value
        FROM {items} CROSS JOIN cronroute AS found
        WHERE found.key IN (
            SELECT cronroute.key FROM cronroute
            WHERE cronroute.key >= {field(1)} AND cronroute.key < {field(2)} AND {{alive}}
            ORDER BY cronroute.key {order} LIMIT {limit:d})"""
    return query, parameters


def refused_changes(changes: Sequence[Change], alive: str) -> Statement:
    """A query for the number of each change that has a false expectation."""
    items, parameters = each_of(
        [(n, *row) for n, change in enumerate(changes) for row in change.expect.items()]
    )
    query = f"""
        SELECT {field(0)} AS number FROM {items}
        WHERE {field(2)} IS NOT (
            SELECT cronroute.value FROM cronroute WHERE cronroute.key = {field(1)} AND {alive})"""
    return query, parameters


def put_rows(changes: Sequence[Change], refused: Statement = ("", [])) -> list[Statement]:
    """The statements that make the changes, but for those whose numbers `refused` selects."""
    rows, parameters = each_of(
        [
            (number, key, value, change.ttl.get(key))
            for number, change in enumerate(changes)
            for key, value in change.put.items()
        ]
    )
    # A row that is to be deleted gets the expiry time 0, for the second statement to find.
    upsert = f"""
        INSERT INTO cronroute (key, value, expires)
        SELECT {field(1)}, coalesce({field(2)}, ''),
            CASE WHEN {field(2)} IS NULL THEN 0 ELSE {NOW} + {field(3)} END
        FROM {rows} WHERE {field(0)} NOT IN ({refused[0]})
        ON CONFLICT (key) DO UPDATE SET value = excluded.value, expires = excluded.expires"""
    return [(upsert, parameters + refused[1]), ("DELETE FROM cronroute WHERE expires = 0", [])]
