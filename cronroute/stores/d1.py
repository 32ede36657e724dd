"""A store in a Cloudflare D1 database."""

from typing import Any

from cronroute.errors import ValidationError
from cronroute.runtime.arguments import count
from cronroute.stores.protocol import DEFAULT_KEEP
from cronroute.stores.sql import Rows, SQLStore, Statement


class D1Store(SQLStore):
    """For Cloudflare Workers: atomic, and timed by the database's clock."""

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

    async def _batch(self, statements: list[Statement], *, writes: bool) -> list[Rows]:
        prepared = [self._binding.prepare(text).bind(*values) for text, values in statements]
        if type(self._binding).__module__ == "pyodide.ffi":
            from pyodide.ffi import to_js  # type: ignore[import-not-found]

            # A JavaScript binding converts nothing itself.
            results = (await self._binding.batch(to_js(prepared))).to_py()
        else:
            results = await self._binding.batch(prepared)
        return [[list(row.values()) for row in result["results"]] for result in results]
