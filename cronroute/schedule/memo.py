"""A bounded cache whose hit costs one dictionary lookup."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypeVar

    K = TypeVar("K")
    V = TypeVar("V")


class Memo(dict["K", "V"]):
    """`memo[key]` is `compute(key)`, remembered until the memo is full and starts afresh.

    Threads need no lock: at worst two of them compute the same value.
    """

    __slots__ = ("compute", "limit")

    def __init__(self, compute: Callable[[K], V], limit: int = 4096) -> None:
        self.compute = compute
        self.limit = limit

    def __missing__(self, key: K) -> V:
        if len(self) >= self.limit:
            self.clear()
        value = self[key] = self.compute(key)
        return value
