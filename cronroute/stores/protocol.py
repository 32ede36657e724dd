"""What a store is: a sorted map of text with compare-and-swap and expiry.

Claims, leases and history are written once, on top of this, in `cronroute.fleet`.
Keys are printable ASCII, shaped "folder/name" with a single slash. Values are ASCII text.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

DEFAULT_KEEP = 1000
CALL_LIMIT = 5.0  # seconds that one call to a store may take


class Change(NamedTuple):
    """Writes that happen together, and only if every row in `expect` still has that value."""

    expect: dict[str, str | None]  # None: the row is absent or has expired
    put: dict[str, str | None]  # None deletes the row
    ttl: dict[str, float]  # seconds, by the store's clock; any other row in `put` never expires


class Scan(NamedTuple):
    """Up to `limit` rows of one folder, with `low <= key < high`, in byte order."""

    low: str
    high: str
    limit: int
    descending: bool


@runtime_checkable
class Store(Protocol):
    """A call may raise any Exception: it counts as "unavailable", and may be made again."""

    keep: int
    """How many instants, and how many events, to keep for each task."""

    any_loop: bool
    """Whether any thread's event loop may call it. If so, a blocked loop keeps its leases."""

    async def read(self, keys: Sequence[str]) -> list[str | None]:
        """Each key's value, or None."""

    async def scan(self, scans: Sequence[Scan]) -> list[list[tuple[str, str]]]:
        """Each scan's (key, value) pairs."""

    async def write(self, changes: Sequence[Change]) -> list[bool]:
        """Whether each change was made. No key that one of them puts appears in another."""
