"""A store in one SQLite file, for every process of one machine."""

import os
from collections.abc import Sequence
from pathlib import Path

from cronroute.errors import ValidationError
from cronroute.runtime.arguments import count
from cronroute.runtime.threads import Threads
from cronroute.stores.protocol import DEFAULT_KEEP, Change
from cronroute.stores.sql import Rows, SQLStore, Statement


class SQLiteStore(SQLStore):
    """A store in a SQLite file, which any number of processes on one machine can share.

    A claim is on disk before its task starts, and setting the machine's clock ends no lease. Give
    the store a file of its own: a long write by anything else would hold up its leases.

    Args:
        path: The file, on a local disk. The first write creates it, but not its folder.
        keep: How many runs to keep in each task's history.

    Raises:
        ValidationError: `path` isn't a file's path, or `keep` isn't a whole number from 1 up.

    Example:
        >>> SQLiteStore("cron.db", keep=5000).path.name
        'cron.db'
    """

    any_loop = True

    def __init__(self, path: str | os.PathLike[str], *, keep: int = DEFAULT_KEEP) -> None:
        from cronroute.stores.sqlite.file import File  # it imports sqlite3, which a Python may lack

        self.path = _resolve(path)
        self.keep = count(keep, "keep")
        self._file = File(self.path)
        self._thread = Threads(1)

    def __repr__(self) -> str:
        return f"SQLiteStore({str(self.path)!r})"

    def close(self) -> None:
        """Let go of the file. A later call opens it again."""
        self._file.close()

    async def write(self, changes: Sequence[Change]) -> list[bool]:
        """Make those `changes` whose expectations hold, in one transaction. See `Store.write`."""
        return await self._thread.run(self._file.write, changes)

    async def _select(self, statements: list[Statement]) -> Rows:
        return await self._thread.run(self._file.select, statements)


def _resolve(path: str | os.PathLike[str]) -> Path:
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or "://" in text or text.startswith("file:") or "\0" in text:
        raise ValidationError("SQLiteStore takes the path of a file, such as 'cron.db'.")
    if text.strip() in ("", ":memory:"):
        raise ValidationError(
            f"SQLiteStore({text!r}) would be shared with no other process and kept nowhere."
            " Give the path of a file, or use MemoryStore()."
        )
    resolved = Path(os.path.expanduser(text)).resolve()
    if os.path.isdir(resolved):
        raise ValidationError(f"{resolved} is a folder. Give a file, like {resolved / 'cron.db'}.")
    return resolved
