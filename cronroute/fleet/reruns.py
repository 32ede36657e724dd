"""Running past instants again: one by `rerun`, or a range by `backfill`."""

import asyncio
import math
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from typing import Any

from cronroute.core.occurrence import Occurrence
from cronroute.core.plan import Group
from cronroute.core.report import Report, Run, Status
from cronroute.core.triggers import RERUN, Event, in_utc
from cronroute.errors import LockHeld, StoreUnavailable, ValidationError
from cronroute.fleet.format import FOREVER, Record, TaskRows, event_name
from cronroute.fleet.lock import holding
from cronroute.fleet.series import Series
from cronroute.fleet.session import DEFAULT_TTL
from cronroute.fleet.target import Target
from cronroute.fleet.transactions import Steps
from cronroute.runtime.clock import clock
from cronroute.stores.protocol import Change, Scan

BUSY_POLL = 0.25  # seconds between a backfill's tries while the task is running


class Reruns:
    def __init__(self, target: Target, upstream: bool) -> None:
        self._target, self._upstream, self._view = target, upstream, target.view
        self._node, self._rows, self._store = target.node, target.rows, target.view.store
        self._timing, self._zone = target.timing, target.zone

    async def rerun(self, at: datetime) -> Report:
        copies = [in_utc(at, "rerun's `at`", self._zone).timestamp()]
        if at.tzinfo is None:  # when the clock goes back, a wall time comes twice
            both = {in_utc(at.replace(fold=fold), "", self._zone).timestamp() for fold in (0, 1)}
            copies = [t for t in sorted(both) if self._timing.first(int(t), int(t))] or copies
        if len(copies) > 1:
            shown = " or ".join(map(self._shown, copies))
            raise ValidationError(f"{at.isoformat()} came twice in its zone. Say which: {shown}.")
        instant = await self._checked_instant(copies[0])
        return await self._run_again(instant, "rerun")

    async def _checked_instant(self, at: float) -> int:
        node, instant = self._node, math.floor(at)
        key = self._rows.run(instant)
        # One that is on record counts even if the schedule has changed since.
        if at == instant and (await self._view.read([key]))[0]:
            return instant
        self._check_scheduled()
        if at > clock().time():
            raise ValidationError(
                f"{self._shown(at)} is in the future. To run {node.name!r} now, fire it."
            )
        if at != instant or self._timing.first(instant, instant) is None:
            before = islice(self._timing.instants(0, instant), 1)
            after = islice(self._timing.instants(instant + 1, FOREVER, forward=True), 1)
            nearest = " and ".join(map(self._shown, (*before, *after)))
            raise ValidationError(
                f"{node.name!r} isn't due at {self._shown(at)}. Its nearest instants: {nearest}."
            )
        return instant

    def _check_scheduled(self) -> None:
        if not self._timing.schedules:
            raise ValidationError(
                f"{self._node.name!r} has no schedule, and so no instants. To run it now, fire it."
            )

    def _shown(self, at: float) -> str:
        return datetime.fromtimestamp(at, self._zone).isoformat()

    async def _run_again(self, instant: int, name: str) -> Report:
        """Raises LockHeld or StoreUnavailable if it couldn't be claimed."""
        target, groups = self._target, self._target.groups(self._upstream, instant)
        event = Event(RERUN, name, target.payload)
        occurrence = Occurrence.of_instant(event, instant, target.env, target.rows.schedule_id)
        occurrence.backfill_task = self._node.name if name == "backfill" else ""
        kept = partial(self._kept_results, groups, instant)
        occurrence.results = await self._view.result_of(kept)
        report = await target.run(occurrence, groups)
        if refusal := occurrence.settled.get(self._node.name):
            if refusal.error:
                raise refusal.error
            return Report()
        run = report.get(self._node.name)
        if run and not run.attempts and isinstance(run.error, LockHeld | StoreUnavailable):
            raise run.error  # say, a live instant got in while it waited for a place
        return report

    def _kept_results(
        self, groups: Sequence[Group], instant: int, change: Change
    ) -> Steps[dict[str, Any]]:
        """What the dependencies that aren't being rerun have kept for this instant."""
        nodes = {job.node.name: job.node for group in groups for job in group}
        results = {}
        for name in {name for node in nodes.values() for name in node.after} - nodes.keys():
            rows = TaskRows(name, self._rows.schedule)
            prefix = rows.reruns + event_name(instant, "")
            reruns = yield Scan(prefix, prefix + "~", rows.keep(self._store), True)
            original = yield [rows.run(instant)]
            records = map(Record.read, filter(None, [*(row for _, row in reruns), *original]))
            success = next((each for each in records if each.status == Status.SUCCEEDED), None)
            if success and "result" in success.details:
                results[name] = success.details["result"]
        return results

    async def plan(self, start: datetime, end: datetime) -> list[datetime]:
        begin = in_utc(start, "The backfill's start", self._zone).timestamp()
        first, stop = math.ceil(begin), in_utc(end, "The backfill's end", self._zone).timestamp()
        self._check_scheduled()
        if stop <= begin:
            raise ValidationError(f"The range's end, {self._shown(stop)}, must be after its start.")
        if stop > clock().time() + 1:
            raise ValidationError(
                f"The range ends at {self._shown(stop)}, in the future. End it now at the latest."
            )
        keep = self._store.keep
        last = min(math.ceil(stop) - 1, math.floor(clock().time()))
        instants = list(islice(self._timing.instants(first, last, forward=True), keep + 1))
        if len(instants) > keep:
            raise ValidationError(
                f"The range has over {keep:,} instants, which is all that the store keeps (keep=)."
                f" End it at {self._shown(instants[-1])} at the latest."
            )
        wanted = await self._view.result_of(partial(self._unsuccessful, instants))
        return [datetime.fromtimestamp(instant, UTC) for instant in wanted]

    def _unsuccessful(self, instants: list[int], _: Change) -> Steps[list[int]]:
        rows = self._rows
        keys = [rows.run(instant) for instant in instants]
        head, state, *records = yield [rows.head, rows.state, *keys]
        series, wanted = Series(self._node, rows, self._timing, self._store.keep, head, state), []
        for instant, row in zip(instants, records, strict=True):
            if row is None and series.may_have_run(instant):
                raise ValidationError(
                    f"The store no longer knows whether {self._node.name!r} succeeded at"
                    f" {self._shown(instant)}. Start after {self._shown(series.cursor.floor)},"
                    " or rerun older instants one by one."
                )
            if row is None or not Record.read(row).is_done:
                wanted.append(instant)
        return wanted

    async def backfill(
        self, start: datetime, end: datetime, on_progress: Callable[[Run, int, int], object] | None
    ) -> list[Run]:
        name, runs = self._node.name, []
        planned = await self.plan(start, end)
        has_begun = False
        try:
            async with holding(self._store, name, self._rows.backfill_lease, DEFAULT_TTL, 0):
                has_begun = True
                for done, moment in enumerate(planned, 1):
                    report = await self._when_free(int(moment.timestamp()))
                    runs += report.all_runs()
                    if on_progress and name in report:
                        on_progress(report[name], done, len(planned))
        except LockHeld:
            if has_begun:
                raise
            raise LockHeld(f"Another backfill of {name!r} is going on.") from None
        return runs

    async def _when_free(self, instant: int) -> Report:
        while True:
            try:
                return await self._run_again(instant, "backfill")
            except LockHeld:  # a live instant goes first
                await asyncio.sleep(BUSY_POLL)
