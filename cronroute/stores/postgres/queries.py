"""The SQL of PostgresStore.

Each query is sent as one message, which the server runs as one transaction. So no session state is
needed, and a client that freezes or dies can never be left holding a lock. Rows travel as JSON.
"""

# An index entry can't be much over 2 KB, and a key can. So `key` holds only this many characters,
# `key_rest` any others, and `key_digest` tells apart the long keys that start alike.
_INDEXED = 1000

TABLE = """\
CREATE TABLE IF NOT EXISTS cronroute (
    namespace text COLLATE "C",
    key text COLLATE "C",
    key_digest bytea,
    key_rest text COLLATE "C" NOT NULL,
    value text,
    expires double precision,
    PRIMARY KEY (namespace, key, key_digest)
);
CREATE INDEX IF NOT EXISTS cronroute_expires ON cronroute (namespace, expires)
    WHERE expires IS NOT NULL;
"""

# Without the lock, two replicas can both pass IF NOT EXISTS, and one then fails.
CREATE = f"SELECT '[]' FROM pg_advisory_xact_lock(hashtext('cronroute')); {TABLE}"

# These last for the transaction only. A write relies on each statement seeing what was committed
# before it. The rest keep the planner on the indexes when a burst has outdated its statistics.
_SETTINGS = """
SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
SET LOCAL statement_timeout = '4s';
SET LOCAL enable_seqscan = off;
SET LOCAL enable_bitmapscan = off;
SET LOCAL enable_sort = off;
SET LOCAL enable_hashjoin = off;
SET LOCAL enable_mergejoin = off;
SET LOCAL jit = off;
"""

# Read once for each statement. Unlike now(), it includes the time spent waiting for locks.
_NOW = "(SELECT date_part('epoch', clock_timestamp()))"
_ALIVE = f"(expires IS NULL OR expires > {_NOW})"


def _primary_key(key: str) -> str:
    digest = f"CASE WHEN length({key}) > {_INDEXED} THEN sha256(convert_to({key}, 'UTF8'))"
    return f"%(namespace)s, left({key}, {_INDEXED}), {digest} ELSE '' END"


def _row_of(key: str) -> str:
    return f"cronroute WHERE (namespace, key, key_digest) = ({_primary_key(key)})"


def _key_columns(key: str) -> str:
    return f"{_primary_key(key)}, substr({key}, {_INDEXED + 1})"


def _page(order: str) -> str:
    return f"""ARRAY(
        SELECT json_build_array(key || key_rest, value) FROM cronroute
        WHERE namespace = %(namespace)s
            AND key BETWEEN left(scan->>0, {_INDEXED}) AND left(scan->>1, {_INDEXED})
            AND key || key_rest >= scan->>0 AND key || key_rest < scan->>1 AND {_ALIVE}
        ORDER BY key {order}, key_rest {order} LIMIT least((scan->>2)::numeric, 1e15))"""


READ = f"""{_SETTINGS}
SELECT json_agg((SELECT value FROM {_row_of("wanted")} AND {_ALIVE}))
FROM json_array_elements_text(%(items)s) AS wanted
"""

SCAN = f"""{_SETTINGS}
SELECT json_agg(CASE WHEN (scan->3)::boolean THEN {_page("DESC")} ELSE {_page("ASC")} END)
FROM jsonb_array_elements(%(items)s) AS scan
"""

# Lock every row that is expected or put. An absent row can't be locked, so it is inserted, which
# makes other writers of that key wait. It gets the value that it is to have, if any, so that a new
# row is written only once. "WHERE false" locks but doesn't update. An item is [key, value, ttl].
_LOCK = f"""
INSERT INTO cronroute (namespace, key, key_digest, key_rest, value, expires)
SELECT {_key_columns("item->>0")}, item->>1, {_NOW} + (item->>2)::double precision
FROM jsonb_array_elements(%(rows)s) AS item
ON CONFLICT (namespace, key, key_digest) DO UPDATE SET value = NULL WHERE false;
"""

# An item is [key, the change's number, what it expects, what it puts, ttl], with `false` where it
# has no such part. Locking a row sets its xmax, so the rows with none are those just inserted.
_CHECK_AND_PUT = f"""
WITH found AS MATERIALIZED (
    SELECT stored.place, stored.is_new, (item->1)::integer AS number,
        item->2 <> 'false' AND item->>2 IS DISTINCT FROM stored.value AS is_unexpected,
        item->3 <> 'false' AS is_put, item->>3 AS value, (item->>4)::double precision AS ttl
    FROM jsonb_array_elements(%(items)s) AS item, LATERAL (
        SELECT ctid AS place, xmax = 0 AS is_new,
            CASE WHEN NOT xmax = 0 AND {_ALIVE} THEN value END AS value
        FROM {_row_of("item->>0")} LIMIT 1
    ) AS stored
), refused AS MATERIALIZED (
    SELECT DISTINCT number FROM found WHERE is_unexpected
), decided AS (
    SELECT *, is_put AND number NOT IN (SELECT number FROM refused) AS is_made FROM found
), updated AS (
    UPDATE cronroute SET value = decided.value, expires = {_NOW} + ttl FROM decided
    WHERE ctid = place AND is_made AND NOT is_new AND decided.value IS NOT NULL
), deleted AS (
    DELETE FROM cronroute WHERE ctid = ANY (ARRAY(
        SELECT place FROM decided WHERE CASE WHEN is_made THEN value IS NULL ELSE is_new END
    ))
)
SELECT coalesce(json_agg(number), '[]') FROM refused;
"""

# Delete some rows that have expired. This comes last and skips locked rows, so it never waits for
# another writer.
_PURGE = f"""
DELETE FROM cronroute WHERE ctid = ANY (ARRAY(
    SELECT ctid FROM cronroute WHERE namespace = %(namespace)s AND expires <= {_NOW}
    ORDER BY expires LIMIT %(purge_limit)s FOR UPDATE SKIP LOCKED
));
"""

WRITE = _SETTINGS + _LOCK + _CHECK_AND_PUT + _PURGE
