"""A store over anything with get, put and delete, such as Workers KV. One value holds a folder."""

import asyncio
import json
import math
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from hashlib import sha256
from inspect import isawaitable
from typing import Any

from cronroute.errors import StoreUnavailable, ValidationError
from cronroute.runtime.arguments import count
from cronroute.runtime.clock import clock
from cronroute.stores.protocol import CALL_LIMIT, DEFAULT_KEEP, Change, Scan

Folder = dict[str, tuple[str, float | None]]  # a row's name: its value, and when it expires

# Workers KV's limits.
_LONGEST_KEY = 512
_SHORTEST_TTL = 60
_WRITE_GAP = 1.0

_POLL = 0.005

# For the whole process, because a Worker makes a new store, on a new binding, for each tick.
_waiting: list["_Write"] = []
_written: dict[str, float] = {}  # when each folder was last written
_rate_limited: set[type] = set()  # the kinds of binding that have refused a quick second write
_turn: dict[str, list[float]] = {}  # when the call that is in progress began


@dataclass(eq=False)
class _Write:
    """A call to `write` that is waiting. Another call may make it, and leave the outcome here."""

    binding_id: object
    kind: type
    changes: Sequence[Change]
    awaited_at: float = 0
    outcome: list[bool] | Exception | None = None

    def can_join(self, other: "_Write") -> bool:
        return (
            self.outcome is None
            and self.binding_id == other.binding_id
            and not _is_abandoned(self.awaited_at)
            and self.delay() <= 0
        )

    def delay(self) -> float:
        """How long until all its folders may be written again."""
        keys = (key for change in self.changes for key in change.put)
        delays = map(_delay_for, map(_folder, keys))
        return max(delays, default=0) if self.kind in _rate_limited else 0


def _delay_for(folder: str) -> float:
    age = clock().monotonic() - _written.get(folder, -math.inf)
    return _WRITE_GAP + _POLL - age if 0 <= age < _WRITE_GAP else 0


class KVStore:
    """A store over Workers KV, or anything else with get, put and delete.

    KV has no atomic write and no clock, so this makes duplicate runs rarer but can't rule them out.
    Use `D1Store` where that matters. The usual form is
    `CronHandler(store=lambda env: KVStore(env.KV))`.

    Args:
        binding: An object with `get(key)`, `put(key, value)` and `delete(key)`, plain or async.
        keep: How many runs to keep in each task's history, and how many event ids to remember.

    Raises:
        ValidationError: `binding` lacks a method, or `keep` isn't a whole number from 1 up.
    """

    any_loop = False
    atomic = False

    def __init__(self, binding: Any, *, keep: int = DEFAULT_KEEP) -> None:
        if not all(hasattr(binding, method) for method in ("get", "put", "delete")):
            raise ValidationError(
                f"KVStore takes an object with get, put and delete, not a {type(binding).__name__}."
                " In a Worker, write store=lambda env: KVStore(env.KV)."
            )
        self.keep = count(keep, "keep")
        self._binding = binding

    def __repr__(self) -> str:
        return "KVStore(<binding>)"

    async def read(self, keys: Sequence[str]) -> list[str | None]:
        """Return the value of each of `keys`, or None. See `Store.read`."""
        async with _one_at_a_time():
            folders = await self._load(keys)
        return [_value(folders, key) for key in keys]

    async def scan(self, scans: Sequence[Scan]) -> list[list[tuple[str, str]]]:
        """Return the rows that each of `scans` asks for. See `Store.scan`."""
        async with _one_at_a_time():
            folders = await self._load(scan.low for scan in scans)
        found = []
        for low, high, limit, descending in scans:
            folder = _folder(low)
            rows = ((f"{folder}/{name}", row[0]) for name, row in folders[folder].items())
            found.append(
                sorted((r for r in rows if low <= r[0] < high), reverse=descending)[:limit]
            )
        return found

    async def write(self, changes: Sequence[Change]) -> list[bool]:
        """Make those `changes` whose expectations hold, as far as this process can tell."""
        # Pyodide makes a new proxy each time that it hands over the same JavaScript object.
        mine = _Write(
            getattr(self._binding, "js_id", id(self._binding)), type(self._binding), changes
        )
        _waiting.append(mine)
        try:
            while mine.outcome is None:
                mine.awaited_at = clock().monotonic()
                await asyncio.sleep(mine.delay())
                async with _one_at_a_time():
                    # Calls that waited for the same folder share one write to it.
                    if mine.outcome is None:
                        await self._commit([w for w in _waiting.copy() if w.can_join(mine)])
        finally:
            _waiting.remove(mine)
        if isinstance(mine.outcome, Exception):
            raise mine.outcome
        return mine.outcome

    async def _commit(self, writes: list[_Write]) -> None:
        failure: Exception = StoreUnavailable("A write to KV was interrupted.")
        try:
            changes = [change for write in writes for change in write.changes]
            old = await self._load(key for c in changes for key in (*c.expect, *c.put))
            new = {folder: dict(rows) for folder, rows in old.items()}
            made = [[_apply(new, change) for change in write.changes] for write in writes]
            await _all(self._save(name, rows) for name, rows in new.items() if rows != old[name])
            for write, outcome in zip(writes, made, strict=True):
                write.outcome = outcome
        except Exception as error:
            failure = error
        finally:
            for write in writes:
                if write.outcome is None:
                    write.outcome = failure

    async def _load(self, keys: Iterable[str]) -> dict[str, Folder]:
        folders = list(dict.fromkeys(map(_folder, keys)))
        texts = await _all(_result(self._binding.get(_kv_key(folder))) for folder in folders)
        now = clock().time()
        return {
            folder: {
                name: (value, expires)
                for name, (value, expires) in json.loads(text or "{}").items()
                if expires is None or expires > now
            }
            for folder, text in zip(folders, texts, strict=True)
        }

    async def _save(self, folder: str, rows: Folder) -> None:
        key, too_soon = _kv_key(folder), _delay_for(folder)
        try:
            await _result(self._put(key, rows))
        except Exception:
            if not too_soon:
                raise
            _rate_limited.add(type(self._binding))
            await asyncio.sleep(too_soon)
            await _result(self._put(key, rows))
        finally:
            now = clock().monotonic()
            _written.pop(folder, None)
            _written[folder] = now
            while not 0 <= now - _written[oldest := next(iter(_written))] < _WRITE_GAP:
                del _written[oldest]

    def _put(self, key: str, rows: Folder) -> Any:
        if not rows:
            return self._binding.delete(key)
        text = json.dumps(rows, separators=(",", ":"))
        last = max(math.inf if expires is None else expires for _, expires in rows.values())
        if last < math.inf:
            ttl = max(_SHORTEST_TTL, math.ceil(last - clock().time()))
            try:
                return self._binding.put(key, text, expirationTtl=ttl)
            except TypeError:
                pass  # a plain put(key, value): the rows still carry their own expiry
        return self._binding.put(key, text)


@asynccontextmanager
async def _one_at_a_time() -> AsyncIterator[None]:
    # Polled, since an asyncio.Lock belongs to one loop, and a Worker can end without releasing it.
    while (holder := _turn.setdefault("holder", mine := [clock().monotonic()])) is not mine:
        if _is_abandoned(holder[0]):
            _turn.clear()
        await asyncio.sleep(_POLL)
    try:
        yield
    finally:
        if _turn.get("holder") is mine:
            _turn.clear()


def _is_abandoned(since: float) -> bool:
    return abs(clock().monotonic() - since) > 2 * CALL_LIMIT


async def _all(calls: Iterable[Any]) -> list[Any]:
    """Like gather, but no call is still running when it raises."""
    results = await asyncio.gather(*calls, return_exceptions=True)
    for result in results:
        if isinstance(result, BaseException):
            raise result
    return results


async def _result(value: Any) -> Any:
    return await value if isawaitable(value) else value


def _folder(key: str) -> str:
    return key.partition("/")[0]


def _kv_key(folder: str) -> str:
    key = f"cronroute:{folder}"
    if len(key) <= _LONGEST_KEY:
        return key
    return f"{key[:100]}/{sha256(folder.encode()).hexdigest()}"


def _value(folders: dict[str, Folder], key: str) -> str | None:
    folder, _, name = key.partition("/")
    row = folders[folder].get(name)
    return row[0] if row else None


def _apply(folders: dict[str, Folder], change: Change) -> bool:
    if any(_value(folders, key) != value for key, value in change.expect.items()):
        return False
    for key, value in change.put.items():
        folder, _, name = key.partition("/")
        if value is None:
            folders[folder].pop(name, None)
        else:
            ttl = change.ttl.get(key)
            folders[folder][name] = (value, None if ttl is None else clock().time() + ttl)
    return True
