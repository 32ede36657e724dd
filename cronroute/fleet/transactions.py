"""Runs many optimistic transactions together, in a few round trips.

A step is a generator. It yields the keys or the scans that it needs, is sent what they hold, and
leaves its writes in a Change. If a row that it read has changed since, it is run again. So it is
after a lost reply: every step must recognise its own earlier write.
"""

import asyncio
import math
import random
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import Any, TypeVar

from cronroute.errors import StoreTooNew, StoreUnavailable
from cronroute.fleet.calls import ask, in_turn
from cronroute.fleet.rows import FORMAT, FORMAT_KEY
from cronroute.runtime.clock import clock
from cronroute.stores.protocol import CALL_LIMIT, Change, Scan, Store

T = TypeVar("T")

Steps = Generator[list[str] | Scan, Any, T]
Step = Callable[[Change], Steps[None]]

MOST_STEPS = 1000  # in one call, so that a huge tick neither blocks the store nor times out
RETRY_PAUSES = (0.02, 0.2, 0.5)


class Transactions:
    """One caller's view of a store. It remembers its own writes, to save reading them back."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self._known: dict[str, str | None] = {}
        self._format: str | None = None

    async def run(self, steps: Sequence[Step]) -> None:
        """Commit every step, or raise StoreUnavailable with any number of them committed."""
        for first in range(0, len(steps), MOST_STEPS):
            await self._commit(steps[first : first + MOST_STEPS])

    async def _commit(self, steps: Sequence[Step]) -> None:
        pauses = iter(RETRY_PAUSES)
        give_up = math.inf
        backoff = 0.0
        while steps:
            try:
                steps, contended = await in_turn(self.store, partial(self._attempt, steps))
            except StoreUnavailable as error:
                self._known = {}
                pause, now = next(pauses, None), clock().monotonic()
                give_up = min(give_up, now + CALL_LIMIT)
                if pause is None or isinstance(error, StoreTooNew) or now >= give_up:
                    raise
                await asyncio.sleep(pause)
                continue
            if contended:
                await asyncio.sleep(random.uniform(0, backoff))
                backoff = min(1, backoff * 3 + 0.002)

    async def _attempt(self, steps: Sequence[Step]) -> tuple[list[Step], bool]:
        """The steps to run again, and whether another writer got in their way."""
        changes = [Change({}, {}, {}) for _ in steps]
        await self._plan(steps, changes)
        again: list[Step] = []
        sent_steps: list[Step] = []
        sent: list[Change] = []
        written: set[str] = set()
        touched: set[str] = set()
        for step, change in zip(steps, changes, strict=True):
            expect, put, _ = change
            if not put:
                continue
            if written.isdisjoint(expect) and touched.isdisjoint(put):
                written.update(put)
                touched.update(expect, put)
                sent_steps.append(step)
                sent.append(change)
            else:
                again.append(step)
        contended = False
        if sent:
            for step, change, made in zip(sent_steps, sent, await self._write(sent), strict=False):
                if made:
                    self._known.update(change.put)
                else:
                    contended = True
                    again.append(step)
                    for key in change.expect:
                        self._known.pop(key, None)
        return again, contended

    async def _plan(self, steps: Sequence[Step], changes: list[Change]) -> None:
        """Run the steps side by side, so that each round of their reads is one call."""
        rows: dict[str, str | None] = {}
        waiting: list[tuple[Steps[None], Change, list[str] | Scan]] = [
            (generator, change, request)
            for step, change in zip(steps, changes, strict=True)
            if (request := next(generator := step(change), None)) is not None
        ]
        while waiting:
            scans = [request for _, _, request in waiting if isinstance(request, Scan)]
            await self._fill(
                rows,
                [
                    key
                    for _, _, request in waiting
                    if isinstance(request, list)
                    for key in request
                    if key not in rows
                ],
            )
            pages = iter(await self.scan(scans))
            current, waiting = waiting, []
            for generator, change, request in current:
                answer: list[Any]
                if isinstance(request, list):
                    answer = [rows[key] for key in request]
                    change.expect.update(zip(request, answer, strict=True))
                else:
                    answer = next(pages)
                try:
                    waiting.append((generator, change, generator.send(answer)))
                except StopIteration:
                    continue

    async def _fill(self, rows: dict[str, str | None], keys: list[str]) -> None:
        known = self._known
        rows.update((key, known[key]) for key in known.keys() & keys)
        unknown = [key for key in dict.fromkeys(keys) if key not in rows]
        if unknown:
            rows.update(zip(unknown, await self.read(unknown), strict=False))

    async def read(self, keys: list[str]) -> list[str | None]:
        if self._format:
            return await ask(self.store, self.store.read(keys))
        *values, version = await ask(self.store, self.store.read([*keys, FORMAT_KEY]))
        if version not in (None, FORMAT):
            raise StoreTooNew(
                f"{self.store!r} is in format {version!r:.20}, and this release reads format"
                f" {FORMAT}. Upgrade cronroute. Nothing was changed."
            )
        self._format = version
        return values

    async def scan(self, scans: list[Scan]) -> list[list[tuple[str, str]]]:
        return await ask(self.store, self.store.scan(scans)) if scans else []

    async def _write(self, changes: list[Change]) -> list[bool]:
        first = [] if self._format else [Change({FORMAT_KEY: None}, {FORMAT_KEY: FORMAT}, {})]
        made = await ask(self.store, self.store.write(first + changes))
        self._format = FORMAT
        return made[len(first) :]
