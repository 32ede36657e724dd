"""Runs many optimistic transactions together, in a few round trips.

A step is a generator. It yields the keys or the scan that it needs, is sent what they hold, and
leaves its writes in a Change. If a row that it read has changed since, it is run again. So it is
after a lost reply: every step must recognise its own earlier write.

A step that knows some rows can put them in its Change's `expect`, and they are then not read.
"""

import asyncio
import math
import random
from collections.abc import Awaitable, Callable, Generator, Iterable, Sequence
from functools import partial
from itertools import chain
from typing import Any, Protocol, TypeVar

from cronroute.errors import CronrouteError, StoreTooNew, StoreUnavailable
from cronroute.fleet.format import (
    FORMAT,
    FORMAT_KEY,
    WHOLE,
    escape,
    name_in_folder,
    unescape,
    whole_folder,
)
from cronroute.runtime.clock import clock
from cronroute.runtime.failures import explain
from cronroute.stores.protocol import CALL_LIMIT, Change, Scan, Store

T = TypeVar("T")

Rows = dict[str, str | None]
Steps = Generator[list[str] | Scan, Any, T]
Step = Callable[[Change], Steps[Any]]

MOST_STEPS = 1000  # in one call, so that a huge tick neither blocks the store nor times out
SMALL_CHUNK = 250
MOST_MERGED = 250
RETRY_PAUSES = (0.02, 0.2, 0.5)


class WriteHook(Protocol):
    """Adds a change of its own to the write that carries its steps."""

    def before_write(self) -> Change | None: ...

    def after_write(self) -> None: ...


async def call_store(store: Store, call: Awaitable[T], limit: float | None = None) -> T:
    """One call to a store, under a time limit, with any fault as StoreUnavailable."""
    limit = getattr(store, "call_limit", CALL_LIMIT) if limit is None else limit
    try:
        async with asyncio.timeout(limit):
            return await call
    except StoreUnavailable:
        raise
    except TimeoutError:
        raise StoreUnavailable(f"{store!r} didn't answer within {limit:.2g} s.") from None
    except Exception as error:
        cause = error if isinstance(error, CronrouteError) else explain(error)
        raise StoreUnavailable(f"{store!r} is unavailable: {cause}") from error


class Transactions:
    """One caller's access to a store. Its first read checks the store's format."""

    def __init__(self, store: Store, hooks: Iterable[WriteHook] = ()) -> None:
        self.store = store
        self._hooks = hooks
        self._writing = asyncio.Lock()
        self._has_format = False
        self._lacks_format = False

    async def run(self, steps: Sequence[Step]) -> None:
        """Commit every step, or raise StoreUnavailable with any number of them committed."""
        if len(steps) <= 2 * SMALL_CHUNK or not self.store.any_loop:
            await self._commit_in_chunks(steps, MOST_STEPS)
            return
        # Two at a time, so that one chunk is worked out while the store is busy with another.
        middle, size = len(steps) // 2, min(max(len(steps) // 8, SMALL_CHUNK), MOST_STEPS)
        halves = (self._commit_in_chunks(half, size) for half in (steps[:middle], steps[middle:]))
        for error in filter(None, await asyncio.gather(*halves, return_exceptions=True)):
            raise error

    async def _commit_in_chunks(self, steps: Sequence[Step], most: int) -> None:
        count = math.ceil(len(steps) / most)
        for n in range(count):
            await self._commit(steps[n * len(steps) // count : (n + 1) * len(steps) // count])

    async def result_of(self, step: Callable[[Change], Steps[T]]) -> T:
        """Commit one step, and give what it returned the last time that it ran."""
        results: list[T] = []

        def noting(change: Change) -> Steps[None]:
            results.append((yield from step(change)))

        await self.run([noting])
        return results[-1]

    async def set_default(self, key: str, value: str, ttl: float) -> str:
        """Add the row for `ttl` seconds unless it exists. Returns the value that it then has."""

        def adding(change: Change) -> Steps[str]:
            if (row := (yield [key])[0]) is None:
                change.put[key], change.ttl[key] = value, ttl
            return row or value

        return await self.result_of(adding)

    async def _commit(self, steps: Sequence[Step]) -> None:
        pauses = iter(RETRY_PAUSES)
        give_up = math.inf
        backoff = 0.0
        while steps:
            try:
                steps, contended = await self._attempt(steps)
            except StoreUnavailable as error:
                pause, now = next(pauses, None), clock().monotonic()
                give_up = min(give_up, now + CALL_LIMIT)
                if pause is None or isinstance(error, StoreTooNew) or now >= give_up:
                    raise
                await asyncio.sleep(pause)
                continue
            if contended:
                await asyncio.sleep(random.uniform(0, backoff))
                backoff = min(0.25, backoff * 3 + 0.002)

    async def _attempt(self, steps: Sequence[Step]) -> tuple[list[Step], bool]:
        """The steps to run again, and whether another writer got in their way."""
        changes = [Change({}, {}, {}) for _ in steps]
        await self._plan(steps, changes)
        sent_steps: list[Step] = []
        sent: list[Change] = []
        held_over: list[Step] = []  # each uses a row that an earlier step of this write does
        written: set[str] = set()
        expected: set[str] = set()
        for step, change in zip(steps, changes, strict=True):
            expect, put, _ = change
            if not put:
                continue
            if written.isdisjoint(expect) and written.isdisjoint(put) and expected.isdisjoint(put):
                written.update(put)
                expected.update(expect)
                sent_steps.append(step)
                sent.append(change)
            else:
                held_over.append(step)
        made: list[bool] = []
        if sent:
            async with self._writing:  # a session must be open before any claim names it
                made = await self._write(sent)
        refused = [step for step, was_made in zip(sent_steps, made, strict=True) if not was_made]
        return refused + held_over, bool(refused)

    async def _plan(self, steps: Sequence[Step], changes: list[Change]) -> None:
        """Run the steps side by side, so that each round of their reads is one call."""
        rows: Rows = {}
        waiting = _go_on(
            (step(change), change.expect, None) for step, change in zip(steps, changes, strict=True)
        )
        while waiting:
            keys = dict.fromkeys(chain.from_iterable(r for _, _, r in waiting if type(r) is list))
            if unread := [key for key in keys if key not in rows] if rows else list(keys):
                rows.update(zip(unread, await self.read(unread), strict=True))
            pages = iter(await self.scan([r for _, _, r in waiting if type(r) is Scan]))
            waiting = _go_on(
                (generator, expect, [expect.setdefault(key, rows[key]) for key in request])
                if type(request) is list
                else (generator, expect, next(pages))
                for generator, expect, request in waiting
            )

    async def read(self, keys: list[str]) -> list[str | None]:
        if self._has_format:
            return await call_store(self.store, self.store.read(keys))
        *values, version = await call_store(self.store, self.store.read([*keys, FORMAT_KEY]))
        if version not in (None, FORMAT):
            raise StoreTooNew(
                f"{self.store!r} is in format {version!r:.20}, and this release reads format"
                f" {FORMAT}. Upgrade cronroute. Nothing was changed."
            )
        self._has_format, self._lacks_format = version is not None, version is None
        return values

    async def scan(self, scans: list[Scan]) -> list[list[tuple[str, str]]]:
        return await call_store(self.store, self.store.scan(scans)) if scans else []

    async def names_in(
        self, folder: str, limit: int = WHOLE, after: str | None = None
    ) -> list[str]:
        """The names of a folder's rows, unescaped and in its order."""
        start = "" if after is None else escape(after) + "!"
        (page,) = await self.scan([whole_folder(folder, limit, start=start)])
        return [unescape(name_in_folder(key)) for key, _ in page]

    async def _write(self, changes: list[Change]) -> list[bool]:
        extra = {hook: change for hook in self._hooks if (change := hook.before_write())}
        first = list(extra.values())
        if self._lacks_format:
            first.append(Change({FORMAT_KEY: None}, {FORMAT_KEY: FORMAT}, {}))
        made = await call_store(self.store, self.store.write(first + changes))
        self._lacks_format = False
        for hook in extra:
            hook.after_write()
        return made[len(first) :]


def _go_on(
    answered: Iterable[tuple[Steps[Any], Rows, Any]],
) -> list[tuple[Steps[Any], Rows, list[str] | Scan]]:
    """Send each step its answer. Returns those that then need the store, with what they ask."""
    waiting = []
    for generator, expect, answer in answered:
        try:
            request = generator.send(answer)
            while expect and type(request) is list and all(map(expect.__contains__, request)):
                request = generator.send(list(map(expect.get, request)))
        except StopIteration:
            continue
        waiting.append((generator, expect, request))
    return waiting


def putting(rows: Rows) -> Step:
    """A step that writes these rows whatever they hold."""

    def step(change: Change) -> Steps[None]:
        change.put.update(rows)
        yield from ()

    return step


def replacing(key: str, old: str | None, new: str | None) -> Step:
    """A step that writes the row only if it still holds `old`."""

    def step(change: Change) -> Steps[None]:
        if (yield [key]) == [old]:
            change.put[key] = new

    return step


class Batch:
    """The steps of all the callers that arrive while the store is busy, to commit together."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.hooks: dict[WriteHook, None] = {}
        self.callbacks: list[Callable[[Batch], None]] = []
        self.is_open = True
        self.error: Exception | None = None
        self.done = asyncio.Event()
        self._merged: dict[object, list[Any]] = {}

    def merge(self, key: object, item: Any, step: Callable[[Any, Change], Steps[None]]) -> None:
        """Have one `step(items, change)` serve all items with this key, as they share a row."""
        items = self._merged.get(key)
        if items is None or len(items) >= MOST_MERGED:
            items = self._merged[key] = []
            self.steps.append(partial(step, items))
        items.append(item)

    def __await__(self) -> Generator[Any, None, object]:
        """Wait until it has ended, committed or not."""
        return self.done.wait().__await__()

    async def committed(self) -> None:
        """Wait for it. Raises StoreUnavailable if any number of its steps may not be in."""
        await self.done.wait()
        if isinstance(self.error, StoreUnavailable):  # a copy, as each raise adds to its traceback
            raise type(self.error)(*self.error.args) from self.error.__cause__
        if self.error is not None:
            raise self.error

    def end(self, error: Exception | None) -> None:
        self.error, self.is_open = error, False
        for callback in self.callbacks:
            callback(self)
        self.steps, self.callbacks, self.hooks, self._merged = [], [], {}, {}
        self.done.set()


class _Queue:
    """Lives for as long as it has batches to commit."""

    def __init__(self, key: object, store: Store) -> None:
        self.waiting: Batch | None = None
        self._task = asyncio.create_task(self._commit_all(store))
        self._task.add_done_callback(partial(self._close, key))
        self._key = key

    async def _commit_all(self, store: Store) -> None:
        while batch := self.waiting:
            self.waiting, batch.is_open = None, False
            try:
                await Transactions(store, batch.hooks).run(batch.steps)
            except Exception as error:
                batch.end(error)
            except BaseException:
                batch.end(StoreUnavailable("The event loop is closing."))
                raise
            else:
                batch.end(None)
        del _queues[self._key]

    def _close(self, key: object, _task: object) -> None:
        if _queues.get(key) is self:  # it was cancelled
            del _queues[key]
            if self.waiting:
                self.waiting.end(StoreUnavailable("The event loop is closing."))


_queues: dict[object, _Queue] = {}


def next_batch(store: Store, invocation: object) -> Batch:
    """The batch that this event loop commits to the store next."""
    # On Cloudflare no invocation may wait for another, so there each has its own queue.
    key = id(store), asyncio.get_running_loop(), None if store.any_loop else id(invocation)
    queue = _queues.get(key) or _queues.setdefault(key, _Queue(key, store))
    if queue.waiting is None:
        queue.waiting = Batch()
    return queue.waiting
