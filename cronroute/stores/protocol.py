"""What a store is: a sorted map of text with compare-and-swap and expiry.

Claims, leases and history are written once, on top of this, in `cronroute.fleet`.
Keys are printable ASCII, shaped "folder/name" with a single slash. Values are ASCII text with no
NUL character.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol, runtime_checkable

DEFAULT_KEEP = 1000
CALL_LIMIT = 5.0  # seconds that one call to a store may take, unless it has a `call_limit`

# Rows in these folders keep leases alive. They always have a ttl, and no other row needs its ttl
# to be exact, so a store that can no longer trust an expiry time takes special care of these.
SESSION_PREFIX = "session:"


class Change(NamedTuple):
    """Writes that happen together, and only if every row in `expect` still has that value.

    Attributes:
        expect: The value that each key must have. None means absent or expired.
        put: The new value of each key. None deletes the row.
        ttl: For keys in `put`, the seconds until the row expires, by the store's clock. Any other
            row in `put` never expires.

    Example:
        Take a row for 30 seconds, if nobody has it:

        >>> change = Change({"locks/a": None}, {"locks/a": "mine"}, {"locks/a": 30})
    """

    expect: dict[str, str | None]
    put: dict[str, str | None]
    ttl: dict[str, float]


class Scan(NamedTuple):
    """A request for the rows of one folder with `low <= key < high`, in byte order.

    Attributes:
        low: The first key that may be returned.
        high: The first key that may not. For a whole folder, use "folder/" and "folder0".
        limit: The most rows to return.
        descending: Whether to start from the highest key.
    """

    low: str
    high: str
    limit: int
    descending: bool


@runtime_checkable
class Store(Protocol):
    """What a store of your own must have. Check one with `cronroute.testing.StoreContract`.

    A call may raise any Exception: it counts as "unavailable", and may be made again.

    A store that can't make a `Change` atomic also sets the attribute `atomic = False`. One whose
    calls may need over 5 seconds sets `call_limit` to the seconds that they may take.
    """

    keep: int
    """How many instants, and how many events, to keep for each task."""

    any_loop: bool
    """Whether any thread's event loop may call it. If so, a blocked loop keeps its leases."""

    async def read(self, keys: Sequence[str]) -> list[str | None]:
        """Return the value of each of `keys`, all as of one moment: None if absent or expired."""

    async def scan(self, scans: Sequence[Scan]) -> list[list[tuple[str, str]]]:
        """Return the (key, value) pairs that each of `scans` asks for."""

    async def write(self, changes: Sequence[Change]) -> list[bool]:
        """Make each of `changes` whose expectations hold, and return whether each was made.

        No key that one change puts appears in another. If you can't tell whether the changes were
        made, raise. Don't send them again, as they would come back as refused.
        """


def purge_limit(changes: Sequence[Change]) -> int:
    """How many expired rows a write should delete.

    It is more than the write adds, so they never pile up, and few enough to keep the write quick.
    """
    return 100 + sum(len(change.ttl) for change in changes)
