"""What every form of schedule can do."""

from __future__ import annotations

from cronroute.schedule.parse.dialects import STANDARD
from cronroute.schedule.search.seek import is_run_by_seeking, nearest_by_seeking, place

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence
    from datetime import datetime, tzinfo

    from cronroute.schedule.forms.cron import Cron
    from cronroute.schedule.parse.dialects import Dialect


class Form:
    """An expression once it has been read. A `Schedule` is a form and a zone.

    A form never changes, and is shared between zones, so its methods take the zone to work in.
    Timestamps are whole seconds since the epoch, and `forward` is FORWARD or BACKWARD.
    """

    __slots__ = ()

    text: str  # reading this again, in `dialect`, gives the same form
    dialect: Dialect = STANDARD
    zone: tzinfo | None  # the zone that the text names
    years: int  # the years that the text names, as bits

    def seek(self, zone: tzinfo, start: int, forward: int) -> int | None:
        """The nearest run at or beyond `start`."""
        raise NotImplementedError

    def count(self, zone: tzinfo, first: int, last: int) -> int:
        """How many runs there are from `first` to `last`, both included."""
        raise NotImplementedError

    def on_whole_minutes(self, zone: tzinfo) -> bool:
        """Whether every run is at second 0 of a UTC minute."""
        raise NotImplementedError

    def spelling(self) -> str:
        """Its text in the standard dialect, without a zone."""
        raise NotImplementedError

    def fingerprint(self) -> str:
        """What it means. Stores keep a digest of this, so it must never change."""
        raise NotImplementedError

    def as_cron(self, zone: tzinfo) -> tuple[Cron, tzinfo] | None:
        """The cron fields, and their zone, that have exactly the same runs, if there are any."""
        return None

    @property
    def parts(self) -> Sequence[Form]:
        return (self,)

    # The rest is the same search with datetimes. A form overrides it only to be quicker.
    # Where `given` is None, the zone to work in is that of the datetime.

    def nearest(
        self, given: tzinfo | None, start: datetime | None, forward: int
    ) -> datetime | None:
        """The nearest run strictly beyond `start`, which defaults to now."""
        zone, start = place(start, given)
        return nearest_by_seeking(self, zone, start, forward)

    def is_run(self, given: tzinfo | None, moment: datetime) -> bool:
        """Whether `moment` is exactly a run."""
        return is_run_by_seeking(self, *place(moment, given))

    def runs(self, zone: tzinfo, start: datetime, forward: int) -> Iterator[datetime]:
        """Every run strictly beyond `start`, nearest first."""
        while (run := self.nearest(zone, start, forward)) is not None:
            yield run
            start = run
