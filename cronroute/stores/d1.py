"""A store in a Cloudflare D1 database."""

from collections.abc import Sequence
from typing import Any

from cronroute.errors import ValidationError
from cronroute.runtime.arguments import count
from cronroute.stores import sql
from cronroute.stores.protocol import DEFAULT_KEEP, Change, purge_limit
from cronroute.stores.sql import Rows, SQLStore, Statement


class D1Store(SQLStore):
    """A store in Cloudflare D1, for Workers. It is atomic, and timed by the database's clock.

    The first write creates its table. It keeps no state between calls, so invocations may share
    one. The usual form is `CronHandler(store=lambda env: D1Store(env.DB))`.

    Args:
        binding: The Worker's D1 binding.
        keep: How many runs to keep in each task's history.

    Raises:
        ValidationError: `binding` isn't a D1 binding, or `keep` isn't a whole number from 1 up.
    """

    any_loop = False

    def __init__(self, binding: Any, *, keep: int = DEFAULT_KEEP) -> None:
        if not (hasattr(binding, "prepare") and hasattr(binding, "batch")):
            raise ValidationError(
                f"D1Store takes a D1 binding, not a {type(binding).__name__}."
                " Write store=lambda env: D1Store(env.DB)."
            )
        self.keep = count(keep, "keep")
        if type(binding).__module__.startswith("workers."):
            from workers import python_to_rpc  # type: ignore[import-not-found]

            # The SDK's wrapper doubles a tick's CPU time, of which the free plan has 10 ms.
            binding = python_to_rpc(binding)
        self._binding = binding

    def __repr__(self) -> str:
        return "D1Store(<binding>)"

    async def write(self, changes: Sequence[Change]) -> list[bool]:
        """Make those `changes` whose expectations hold, in one batch. See `Store.write`."""
        statements = _write(changes)
        try:
            results = await self._batch(statements)
        except Exception as error:
            if not sql.is_table_missing(error):
                raise
            create: list[Statement] = [(text, []) for text in sql.CREATE]
            results = (await self._batch(create + statements))[len(create) :]
        refused = {number for (number,) in results[1]}
        return [number not in refused for number in range(len(changes))]

    async def _select(self, statements: list[Statement]) -> Rows:
        queries = [(text.format(alive=sql.ALIVE), values) for text, values in statements]
        try:
            return [row for rows in await self._batch(queries) for row in rows]
        except Exception as error:
            if not sql.is_table_missing(error):
                raise
            return []

    async def _batch(self, statements: list[Statement]) -> list[Rows]:
        """Run the statements as one transaction, and give the rows of each."""
        prepared = [self._binding.prepare(text).bind(*values) for text, values in statements]
        if type(self._binding).__module__ == "pyodide.ffi":
            from pyodide.ffi import to_js  # type: ignore[import-not-found]

            # A JavaScript binding converts nothing itself.
            results = (await self._binding.batch(to_js(prepared))).to_py()
        else:
            results = await self._binding.batch(prepared)
        return [[list(row.values()) for row in result["results"]] for result in results]


def _write(changes: Sequence[Change]) -> list[Statement]:
    """Four statements, however many changes there are. The second gives the refused ones."""
    expected, keys = sql.each_of(list({key for change in changes for key in change.expect}))
    purge = f"""
        DELETE FROM cronroute WHERE NOT {sql.ALIVE} AND key IN (
            SELECT item.value FROM {expected} UNION ALL SELECT key FROM ({sql.FIRST_EXPIRED}))"""
    # The purge has settled which expected rows are alive. Looking at the clock again could make
    # the two uses of this query disagree.
    refused = sql.refused_changes(changes, alive="1")
    return [(purge, [*keys, str(purge_limit(changes))]), refused, *sql.put_rows(changes, refused)]
