"""The tables in a store's file, and how their rows expire.

`cronroute.expires` is a wall-clock time. That clock can be set, so each row that expires also gets
a timer on the machine's monotonic clock. The timer decides, unless the row has none or the machine
has restarted since.
"""

import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from sqlite3 import Connection, OperationalError

from cronroute.runtime.text import digest
from cronroute.stores import sql
from cronroute.stores.protocol import SESSION_PREFIX, Change, purge_limit
from cronroute.stores.sql import NOW, Rows, Statement, field

_CREATE = [
    *sql.CREATE,
    "CREATE TABLE IF NOT EXISTS cronroute_timers"
    " (key TEXT PRIMARY KEY, boot TEXT, started REAL, ttl REAL) WITHOUT ROWID",
    *(
        f"CREATE TRIGGER IF NOT EXISTS cronroute_{name} AFTER {event} ON cronroute"
        " WHEN old.expires IS NOT NULL BEGIN DELETE FROM cronroute_timers WHERE key = old.key; END"
        for name, event in [("deleted", "DELETE"), ("rewritten", "UPDATE OF value")]
    ),
]

# After a restart there is only the wall clock. If that is now earlier than a session's last
# renewal, it has been set back, and waiting for it would keep a dead process's leases that long.
_ALIVE = f"""(cronroute.expires IS NULL OR coalesce(
    (
        SELECT CASE
            WHEN boot = boot_id() AND started <= monotonic() THEN monotonic() < started + ttl
            WHEN timer.key GLOB '{SESSION_PREFIX}*' AND cronroute.expires - ttl > {NOW} + 1 THEN 0
        END
        FROM cronroute_timers AS timer WHERE timer.key = cronroute.key
    ),
    cronroute.expires > {NOW}
))"""
_PURGE = f"DELETE FROM cronroute WHERE key IN ({sql.FIRST_EXPIRED}) AND NOT {_ALIVE}"
_START_TIMERS = f"""
    INSERT OR REPLACE INTO cronroute_timers (key, boot, started, ttl)
    SELECT {field(0)}, boot_id(), monotonic(), {field(1)} FROM {{items}}"""


def add_functions(connection: Connection) -> None:
    # "Deterministic" lets SQLite call them once for a statement, not once for each row.
    connection.create_function("boot_id", 0, _boot_id, deterministic=True)
    connection.create_function("monotonic", 0, lambda: time.monotonic(), deterministic=True)


@cache
def _boot_id() -> str:
    """Text that is the same for processes whose monotonic clocks are, as far as the system says."""
    parts = []
    for path in ("/proc/sys/kernel/random/boot_id", "/proc/self/timens_offsets"):
        with suppress(OSError):
            parts += Path(path).read_text().split()
    return digest(*parts)[:12]


def select(connection: Connection, statements: list[Statement]) -> Rows:
    for alive in (_ALIVE, sql.ALIVE):  # a file that only version 0.1 has written has no timers
        try:
            queries = [(text.format(alive=alive), values) for text, values in statements]
            return [row for query in queries for row in connection.execute(*query).fetchall()]
        except OperationalError as error:
            if not sql.is_table_missing(error):
                raise
    return []


def write(connection: Connection, changes: Sequence[Change]) -> list[bool]:
    try:
        connection.execute(_PURGE, [purge_limit(changes)])
    except OperationalError as error:
        if not sql.is_table_missing(error):
            raise
        for statement in _CREATE:
            connection.execute(statement)
    refused = {number for (number,) in connection.execute(*sql.refused_changes(changes, _ALIVE))}
    made = [change for number, change in enumerate(changes) if number not in refused]
    for statement, parameters in sql.put_rows(made):
        connection.execute(statement, parameters)
    ttls = [(key, ttl[key]) for _, put, ttl in made for key in ttl if put.get(key) is not None]
    if ttls:
        items, parameters = sql.each_of(ttls)
        connection.execute(_START_TIMERS.format(items=items), parameters)
    return [number not in refused for number in range(len(changes))]
