"""`@at 2027-06-01T09:00`: one run."""

from __future__ import annotations

from datetime import datetime, tzinfo

from cronroute.schedule.forms.cron import Cron
from cronroute.schedule.forms.form import Form
from cronroute.schedule.parse.dialects import STANDARD
from cronroute.schedule.parse.parser import PARSERS
from cronroute.schedule.search.changes import DAY
from cronroute.schedule.search.pattern import FORWARD
from cronroute.schedule.text import wall_time_text


class OneOff(Form):
    """One run, at `time`: a naive wall time in the schedule's zone."""

    __slots__ = ("_cron", "text", "time", "years", "zone")

    def __init__(self, time: datetime, text: str, zone: tzinfo | None) -> None:
        self.time, self.text, self.zone = time, text, zone
        self.years = 1 << time.year
        # Seven cron fields can name one time, and they already keep the rule for clock changes.
        self._cron = PARSERS[STANDARD](f"{time:%S %M %H %d %m * %Y}")

    def seek(self, zone: tzinfo, start: int, forward: int) -> int | None:
        return self._cron.seek(zone, start, forward)

    def count(self, zone: tzinfo, first: int, last: int) -> int:
        run = self.seek(zone, -DAY, FORWARD)  # no zone was in 1970 a day before UTC was
        return int(run is not None and first <= run <= last)

    def on_whole_minutes(self, zone: tzinfo) -> bool:
        return self._cron.on_whole_minutes(zone)

    def spelling(self) -> str:
        return f"@at {wall_time_text(self.time)}"

    def fingerprint(self) -> str:
        return f"at {self.time.isoformat()}"

    def as_cron(self, zone: tzinfo) -> tuple[Cron, tzinfo]:
        return self._cron, zone
