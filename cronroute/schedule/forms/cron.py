"""Five, six or seven cron fields."""

from __future__ import annotations

from cronroute.schedule.bits import members
from cronroute.schedule.forms.form import Form
from cronroute.schedule.search import seek as search
from cronroute.schedule.search.changes import keeps_whole_minutes
from cronroute.schedule.search.months import LAST, day_text, weekday_text
from cronroute.schedule.search.pattern import Pattern

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from datetime import datetime, tzinfo


class Cron(Pattern, Form):
    """A pattern of wall times, with the text that it was read from."""

    __slots__ = ("dialect", "text", "zone")

    # These functions take a pattern first, so they serve as methods with no extra call.
    seek = search.seek
    nearest = search.nearest
    is_run = search.is_run

    # These two load on first use, so that a program that needs only `next_run` starts sooner.

    def runs(self, zone: tzinfo, start: datetime, forward: int) -> Iterator[datetime]:
        import cronroute.schedule.search.odometer as odometer

        return odometer.runs(self, zone, start, forward)

    def count(self, zone: tzinfo, first: int, last: int) -> int:
        from cronroute.schedule.search.count import count_runs

        return count_runs(self, zone, first, last)

    def on_whole_minutes(self, zone: tzinfo) -> bool:
        return self.seconds.bits == 1 and keeps_whole_minutes(zone)

    def spelling(self) -> str:
        import cronroute.schedule.parse.writer as writer  # not above, as the parser imports Cron

        return writer.standard_spelling(self)

    def fingerprint(self) -> str:
        times = members(self.seconds.bits), members(self.minutes.bits), members(self.hours.bits)
        dates = self.listed_days(), members(self.months.bits), self.listed_weekdays()
        return str((*times, *dates, members(self.years) or None, self.either_day))

    def as_cron(self, zone: tzinfo) -> tuple[Cron, tzinfo]:
        return self, zone

    def listed_days(self) -> tuple[int | str, ...]:
        return tuple(n if n < LAST else day_text(n) for n in members(self.days.bits))

    def listed_weekdays(self) -> tuple[int | str, ...]:
        return tuple(n if n < 7 else weekday_text(n) for n in members(self.weekdays.bits))
