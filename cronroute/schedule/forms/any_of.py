"""`30 8 * * *; 0 17 * * *`: the runs of any of several parts."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from datetime import datetime, tzinfo
from itertools import groupby

from cronroute.schedule.forms.form import Form
from cronroute.schedule.search.seek import place
from cronroute.schedule.zones import zone_name


class AnyOf(Form):
    """Two or more parts in one zone, none of them a list. An instant that they share is one run."""

    __slots__ = ("_parts", "text", "years", "zone")

    def __init__(self, parts: Sequence[Form], zone: tzinfo | None) -> None:
        self._parts, self.zone = tuple(parts), zone
        self.text = ("" if zone is None else f"CRON_TZ={zone_name(zone)} ") + self.spelling()
        self.years = 0
        for part in parts:
            self.years |= part.years

    @property
    def parts(self) -> Sequence[Form]:
        return self._parts

    def seek(self, zone: tzinfo, start: int, forward: int) -> int | None:
        found = [run for p in self._parts if (run := p.seek(zone, start, forward)) is not None]
        return (min if forward else max)(found, default=None)

    def count(self, zone: tzinfo, first: int, last: int) -> int:
        from cronroute.schedule.compare.measure import count_shared_once

        return count_shared_once(self, zone, first, last)

    def on_whole_minutes(self, zone: tzinfo) -> bool:
        return all(part.on_whole_minutes(zone) for part in self._parts)

    def spelling(self) -> str:
        return "; ".join(part.spelling() for part in self._parts)

    def fingerprint(self) -> str:
        return "; ".join(sorted({part.fingerprint() for part in self._parts}))

    def nearest(
        self, given: tzinfo | None, start: datetime | None, forward: int
    ) -> datetime | None:
        if start is None:  # every part must see the same "now"
            given, start = place(start, given)
        best = None
        for part in self._parts:
            run = part.nearest(given, start, forward)
            if run is not None and (best is None or _is_before(run, best) == forward):
                best = run
        return best

    def is_run(self, given: tzinfo | None, moment: datetime) -> bool:
        return any(part.is_run(given, moment) for part in self._parts)

    def runs(self, zone: tzinfo, start: datetime, forward: int) -> Iterator[datetime]:
        each = (part.runs(zone, start, forward) for part in self._parts)
        merged = heapq.merge(*each, key=datetime.timestamp, reverse=not forward)
        return (next(same) for _, same in groupby(merged, datetime.timestamp))


def _is_before(a: datetime, b: datetime) -> bool:
    # In one zone Python compares wall times, which is wrong in the second copy of a repeated hour.
    return a.timestamp() < b.timestamp() if a.fold or b.fold else a < b
