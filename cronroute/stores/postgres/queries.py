"""The SQL of PostgresStore.

Each query is sent as one message, which the server runs as one transaction. So it works behind any
pooler, and a client that freezes or dies can never be left holding a lock. Answers are JSON.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter
from typing import NamedTuple

from cronroute.runtime.text import to_json
from cronroute.stores.protocol import Change, Scan, purge_limit

# An index entry can't be much over 2 KB, and a key can. So `key` holds only this many characters,
# `key_rest` any others, and `key_digest` tells apart the long keys that start alike. The namespace
# is a prefix of `key`, as a column of its own makes the index's lookups slower.
_INDEXED = 1000

# Most rows are rewritten often. With room left in their page, that needs no new index entry.
# A schema's default grants may reach an anonymous role, as on Supabase, so they are taken back.
# Row-level security would also shut out the roles that are granted access on purpose.
TABLE = """\
CREATE TABLE IF NOT EXISTS cronroute (
    key text COLLATE "C",
    key_digest bytea,
    key_rest text COLLATE "C" NOT NULL,
    value text,
    expires double precision,
    PRIMARY KEY (key, key_digest)
) WITH (fillfactor = 80);
CREATE INDEX IF NOT EXISTS cronroute_expires ON cronroute (expires) WHERE expires IS NOT NULL;
DO $$ BEGIN EXECUTE (
    SELECT concat('REVOKE ALL ON cronroute FROM PUBLIC', string_agg(', ' || grantee::regrole, ''))
    FROM pg_class, aclexplode(relacl)
    WHERE oid = 'cronroute'::regclass AND grantee NOT IN (0, relowner)
); END $$;
"""

# Without the lock, two replicas can both pass IF NOT EXISTS, and one then fails.
CREATE = f"SELECT '[]' FROM pg_advisory_xact_lock(hashtext('cronroute')); {TABLE}"

# It has an answer only if the session is the client's own: a pooler greets its client with a
# made-up process id. From version 14 the server ends an idle session, so that it can scale to zero.
SET_UP_SESSION = """
SELECT json_build_array(CASE WHEN current_setting('idle_session_timeout', true) = '0'
    THEN set_config('idle_session_timeout', %(idle_limit)s, false) END)
WHERE pg_backend_pid() = %(process)s::bigint
"""

# These last for the transaction only. A write relies on each statement seeing what was committed
# before it. The rest keep the planner on the indexes whatever its statistics say, so that one plan
# suits a table of any size.
_SETTINGS = """
SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
SET LOCAL statement_timeout = '4s';
SET LOCAL enable_seqscan = off;
SET LOCAL enable_bitmapscan = off;
SET LOCAL enable_sort = off;
SET LOCAL enable_hashjoin = off;
SET LOCAL enable_mergejoin = off;
SET LOCAL jit = off;
SET LOCAL plan_cache_mode = force_generic_plan;
"""

_CLOCK = "date_part('epoch', clock_timestamp())"  # it moves on while a lock is awaited
_STARTED = "date_part('epoch', statement_timestamp())"
_NAME = "substr(key, length(%(prefix)s) + 1) || key_rest"  # a row's key, as the caller knows it
_ALIVE = f"(expires IS NULL OR expires > {_STARTED})"


def _if_long(key: str, then: str, otherwise: str = "''") -> str:
    return f"CASE WHEN octet_length({key}) > {_INDEXED} THEN {then} ELSE {otherwise} END"


def _indexed(key: str) -> str:
    return f"%(prefix)s || {_if_long(key, f'left({key}, {_INDEXED})', key)}"


def _primary_key(key: str) -> str:
    digest = _if_long(key, f"sha256(convert_to({key}, 'UTF8'))")
    return f"{_indexed(key)}, {digest}"


def _row_of(key: str) -> str:
    return f"cronroute WHERE (key, key_digest) = ({_primary_key(key)})"


def _page(order: str) -> str:
    return f"""ARRAY(
        SELECT ARRAY[{_NAME}, value] FROM cronroute
        WHERE key BETWEEN {_indexed("low")} AND {_indexed("high")}
            AND {_NAME} >= low AND {_NAME} < high AND {_ALIVE}
        ORDER BY key {order}, key_rest {order} LIMIT most)"""


_READ = f"""
SELECT json_agg((SELECT value FROM {_row_of("wanted")} AND {_ALIVE}))
FROM unnest(%(keys)s::text[]) AS wanted;
"""

_SCAN = f"""
SELECT json_agg(CASE WHEN is_descending THEN {_page("DESC")} ELSE {_page("ASC")} END)
FROM unnest(%(lows)s::text[], %(highs)s::text[], %(limits)s::bigint[], %(descending)s::boolean[])
    AS scan (low, high, most, is_descending);
"""

# A write has an item for each key of each change, sorted by key, and sent as an array for each
# column. It has four stages. Each waits for the last, as it leaves out the changes that failed:
#
# 1. Check the expectations, with no lock. So a replica that has lost a claim writes nothing.
# 2. Lock the rows that exist.
# 3. Insert the others, which makes other writers of those keys wait, as a lock would.
# 4. Update and delete the locked rows.
#
# Every writer keeps that order, and the order of the keys, so none deadlocks. A change is
# "overtaken" if a row turns out in stage 2 or 3 to have changed or expired since stage 1.
_CHECK_AND_PUT = f"""
WITH found AS MATERIALIZED (
    SELECT name, number, is_put, new_value, ttl, place, expires,
        is_checked AND expected IS DISTINCT FROM CASE WHEN {_ALIVE} THEN value END AS is_unexpected
    FROM unnest(
        %(names)s::text[], %(numbers)s::integer[], %(checks)s::boolean[], %(expected)s::text[],
        %(puts)s::boolean[], %(values)s::text[], %(ttls)s::double precision[]
    ) AS item (name, number, is_checked, expected, is_put, new_value, ttl)
    LEFT JOIN LATERAL (SELECT ctid AS place, value, expires FROM {_row_of("name")} LIMIT 1)
        AS stored ON true
), refused AS MATERIALIZED (
    SELECT DISTINCT number FROM found WHERE is_unexpected
), not_locked AS MATERIALIZED (
    SELECT number FROM found WHERE CASE
        WHEN place IS NULL OR number IN (TABLE refused) THEN false
        WHEN place = (SELECT ctid FROM cronroute WHERE ctid = place FOR UPDATE)
            THEN expires > {_STARTED} AND expires <= {_CLOCK}
        ELSE true END
), absent AS MATERIALIZED (
    SELECT name, number, new_value, ttl FROM found
    WHERE place IS NULL AND number NOT IN (TABLE refused UNION ALL TABLE not_locked)
), inserted AS (
    INSERT INTO cronroute (key, key_digest, key_rest, value, expires)
    SELECT {_primary_key("name")}, {_if_long("name", f"substr(name, {_INDEXED + 1})")},
        new_value, {_CLOCK} + ttl
    FROM absent ON CONFLICT DO NOTHING
    RETURNING ctid AS place, {_NAME} AS name, value
), overtaken AS MATERIALIZED (
    TABLE not_locked UNION SELECT number FROM absent WHERE name NOT IN (SELECT name FROM inserted)
), made AS MATERIALIZED (
    SELECT place, new_value, ttl FROM found
    WHERE is_put AND place IS NOT NULL AND number NOT IN (TABLE refused UNION ALL TABLE overtaken)
), updated AS (
    UPDATE cronroute SET value = new_value, expires = {_CLOCK} + ttl FROM made
    WHERE ctid = place AND new_value IS NOT NULL
)
SELECT json_build_array(ARRAY(TABLE refused), ARRAY(TABLE overtaken)),
    set_config('cronroute.unwanted', ARRAY(
        SELECT place FROM made WHERE new_value IS NULL UNION ALL
        SELECT place FROM inserted WHERE value IS NULL OR EXISTS (TABLE overtaken)
            AND name NOT IN (SELECT name FROM absent WHERE number NOT IN (TABLE overtaken))
    )::text, true);
"""

# A statement can't delete what it has inserted, so the rows to delete are left for this one. It
# also deletes some that have expired, and skips locked ones, so it never waits for another writer.
_DELETE = f"""
DELETE FROM cronroute WHERE ctid = ANY (current_setting('cronroute.unwanted')::tid[] || ARRAY(
    SELECT ctid FROM cronroute WHERE expires <= {_STARTED}
    ORDER BY expires LIMIT %(purge_limit)s FOR UPDATE SKIP LOCKED
));
"""

# The server's clock orders the calls. The process id keeps simultaneous ones apart.
_SUFFIX = """
    lpad(to_hex((date_part('epoch', clock_timestamp()) * 1e6)::bigint), 14, '0')
    || lpad(to_hex(pg_backend_pid()), 8, '0') || lpad(to_hex(number), 8, '0')
"""

# Each item is [the namespace's prefix, the start of the key, the value].
NEW_ROWS = f"""
(key, key_digest, key_rest, value)
SELECT {_primary_key("name") % {"prefix": "prefix"}},
    {_if_long("name", f"substr(name, {_INDEXED + 1})")}, value
FROM (
    SELECT item->>0 AS prefix, (item->>1) || {_SUFFIX} AS name, item->>2 AS value
    FROM json_array_elements($1::text::json) WITH ORDINALITY AS items (item, number)
) AS new
"""

INSERT = f"INSERT INTO cronroute {NEW_ROWS.replace('$1', '%(items)s')};"
READ = _SETTINGS + _READ
SCAN = _SETTINGS + _SCAN
WRITE = _SETTINGS + _CHECK_AND_PUT + _DELETE


class Prepared(NamedTuple):
    """What to send in place of a query, on a connection that can keep prepared statements."""

    first_time: str
    later: str


def _prepared(settings: str, **statements: str) -> Prepared:
    preparations, calls = "", ""
    for name, statement in statements.items():
        arguments = list(dict.fromkeys(re.findall(r"%\((\w+)\)s", statement)))
        numbered = statement % {argument: f"${n}" for n, argument in enumerate(arguments, 1)}
        preparations += f"PREPARE {name} AS {numbered}"
        calls += f"EXECUTE {name} ({', '.join(f'%({argument})s' for argument in arguments)});"
    return Prepared(settings + preparations + calls, settings + calls)


# Parsing and planning would be four fifths of the server's work for a small write.
PREPARED = {
    INSERT: _prepared("", cronroute_insert=INSERT),
    READ: _prepared(_SETTINGS, cronroute_read=_READ),
    SCAN: _prepared(_SETTINGS, cronroute_scan=_SCAN),
    WRITE: _prepared(_SETTINGS, cronroute_put=_CHECK_AND_PUT, cronroute_delete=_DELETE),
}


def scan_arguments(scans: Sequence[Scan]) -> dict[str, str]:
    lows, highs, limits, descending = zip(*scans, strict=True)
    return {
        "lows": text_array(lows),
        "highs": text_array(highs),
        "limits": _plain_array([min(limit, 10**15) for limit in limits]),
        "descending": _plain_array(descending),
    }


def write_arguments(changes: Mapping[int, Change]) -> dict[str, str]:
    """For WRITE. Its answer names the changes by their numbers here."""
    items = [
        (key, number, key in expect, expect.get(key), key in put, put.get(key), ttl.get(key))
        for number, (expect, put, ttl) in changes.items()
        for key in expect | put
    ]
    items.sort(key=itemgetter(0))
    names, numbers, checks, expected, puts, values, ttls = zip(*items, strict=True)
    return {
        "names": text_array(names),
        "numbers": _plain_array(numbers),
        "checks": _plain_array(checks),
        "expected": text_array(expected),
        "puts": _plain_array(puts),
        "values": text_array(values),
        "ttls": _plain_array(ttls),
        "purge_limit": str(purge_limit(list(changes.values()))),
    }


def text_array(texts: Iterable[str | None]) -> str:
    """An array literal. It is joined by hand, as a burst has hundreds of thousands of members."""
    members = [
        "NULL" if text is None else '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
        for text in texts
    ]
    return "{" + ",".join(members) + "}"


def _plain_array(members: Sequence[float | None]) -> str:
    return "{" + to_json(members)[1:-1] + "}"
