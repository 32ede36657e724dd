"""How far a task's instants have got: what was missed, what is kept, and what is too old to tell.

Time may leap, after an outage or because a clock is wrong. The head only moves forward, so each
leap leaves a bookmark. If the head turns out to be in the future, work goes on from the bookmark.
"""

from dataclasses import dataclass

from cronroute.core.report import Status
from cronroute.core.triggers import CLOCK_SKEW
from cronroute.fleet.declarations import Timing
from cronroute.fleet.format import (
    ACTIVE,
    NEVER,
    NOBODY,
    Bookmark,
    News,
    Record,
    Tally,
    TaskRows,
    instant_name,
    name_in_folder,
    read_head,
    read_state,
    whole_folder,
    write_head,
    write_state,
)
from cronroute.fleet.records import MISSED, settle
from cronroute.fleet.session import Session
from cronroute.fleet.state import note_failure, with_missed
from cronroute.fleet.transactions import Steps
from cronroute.stores.protocol import Change, Scan

MISSED_RECORDS = 5  # how many of an outage's instants get a record
RECENT_BOOKMARKS, WIDE_BOOKMARKS = 4, 2


@dataclass(slots=True)
class Watch:
    """What one process knows of a task, and the store doesn't."""

    served_since: int | None = None  # the store may have been down ever since
    added_again_at: int = NEVER
    stored_seen: int = NEVER  # if the store now says less, it has lost data
    stored_born: int | None = None  # and if this has changed, another replica has started afresh


class Progress:
    """One task's head and state, inside a step that concerns the time `at`."""

    __slots__ = (
        "_at",
        "_bookmark",
        "_keep",
        "_now",
        "_stored_state",
        "claimed",
        "floor",
        "found_data_loss",
        "head",
        "is_muted",
        "kept",
        "oldest",
        "pause",
        "rows",
        "schedule",
        "seen",
        "state",
        "watch",
    )

    def __init__(
        self, rows: TaskRows, head: str | None, state: str | None, keep: int, at: int, now: float
    ) -> None:
        self.rows = rows
        self.head = read_head(head)
        self.seen, self.claimed, self.floor, self.kept, self.schedule = self.head
        self.state = self._stored_state = read_state(state)
        self.found_data_loss = False
        self.pause = self.state.paused
        self.is_muted = bool(self.state.paused_upstream)
        """Whether a task that it follows is paused. Then its instants aren't missed either."""
        self.watch: Watch | None = None
        self.oldest: list[tuple[str, str]] | None = None  # its first records, if they are known
        self._keep, self._at, self._now = keep, at, now
        self._bookmark: Bookmark | None = None

    @property
    def needs_loading(self) -> bool:
        is_ahead = self.seen > self._now and self.seen > self._at
        return is_ahead or (self.state.born is None and self.schedule != NOBODY)

    def load(self, change: Change, ticked_at: float = NEVER) -> Steps[None]:
        """Complete a state that release 0.1 left out, and go back to a bookmark if time has.

        `ticked_at` is the time of the tick that catches up on `at`.
        """
        if self.state.born is None:
            is_ahead = self.seen > self._now + CLOCK_SKEW
            self.state = self.state._replace(
                born=self.seen if is_ahead else NEVER,
                since=self.state.since or min(self.seen, self._at),
                listing=self.state.listing or ACTIVE,
                succeeded=(yield from self._latest_success(self.seen)),
            )
        if self.seen > self._now and (
            bookmark := self._bookmark_for(max(self._at, int(ticked_at)))
        ):
            others = tuple(each for each in self.state.bookmarks if each != bookmark)
            self.state = self.state._replace(bookmarks=others)
            has_just_returned = bookmark.counted_up_to != self.head.seen
            if has_just_returned:
                bookmark = yield from self._return_to(change, bookmark)
            self._bookmark, self.seen, self.claimed = bookmark, bookmark.seen, bookmark.claimed
            if has_just_returned:
                self.save(change)

    @property
    def is_at_bookmark(self) -> bool:
        """Whether some of its records are in the future, after a wrong clock."""
        return self._bookmark is not None

    def _bookmark_for(self, at: int) -> Bookmark | None:
        state, is_far_ahead = self.state, self.seen > self._now + CLOCK_SKEW
        in_use = [  # work has gone on from these, and by our clock it still does
            each
            for each in state.bookmarks
            if each.records_ahead is not None
            and each.seen <= self._now + CLOCK_SKEW
            and max(at, self._now) < each.until
        ]
        if in_use:
            return max(in_use, key=lambda each: each.seen)
        fitting = [
            each
            for each in state.bookmarks
            if each.seen - CLOCK_SKEW <= at < each.until
            and (is_far_ahead or each.records_ahead is not None)
        ]
        if fitting or not is_far_ahead or at >= self.seen:
            return max(fitting, key=lambda each: (each.seen <= at, each.seen), default=None)
        if state.born is not None and at < state.born:
            return Bookmark(NEVER, NEVER, state.born)
        if state.succeeded is not None and state.succeeded < at <= self._now + CLOCK_SKEW:
            # A replica of release 0.1 leapt, which leaves no bookmark.
            is_unexplained = all(each.until <= at for each in state.bookmarks)
            return Bookmark(NEVER, NEVER, self.seen, state.succeeded) if is_unexplained else None
        return None

    def _return_to(self, change: Change, bookmark: Bookmark) -> Steps[Bookmark]:
        """Forget the instants that a wrong clock took for missed, and count the records ahead."""
        ahead = yield whole_folder(self.rows.runs, 2 * self._keep, start=instant_name(self._at + 1))
        future = max(self._at, self._now + CLOCK_SKEW)
        known = bookmark.counted_up_to or self.head.seen
        mistaken = {
            key: row
            for key, row in ahead
            if Record.read(row).standing == Status.MISSED
            and future < (instant := int(name_in_folder(key)))
            and not bookmark.until < instant <= known
        }
        change.expect.update(mistaken)
        change.put.update(dict.fromkeys(mistaken))
        self.kept -= len(mistaken)
        state = self.state
        self.state = state._replace(
            missed=None if state.missed and state.missed.last > future else state.missed,
            since=min(state.since or state.born or self._at, self._at),
        )
        return bookmark._replace(
            records_ahead=len(ahead) - len(mistaken), counted_up_to=self.head.seen
        )

    def _latest_success(self, until: int) -> Steps[int | None]:
        folder = self.rows.runs
        for limit in (3, self._keep):
            page = yield Scan(folder, folder + instant_name(until + 1), limit, True)
            for key, row in page:
                if Record.read(row).standing == Status.SUCCEEDED:
                    return int(name_in_folder(key))
            if len(page) < limit:
                break
        return None

    @property
    def last_success(self) -> int | None:
        if self._bookmark and self._at <= self._now + CLOCK_SKEW:
            return self._bookmark.succeeded
        return self.state.succeeded

    @property
    def is_too_old(self) -> bool:
        """Whether `at` may have had a record that has been dropped."""
        bookmark = self._bookmark
        if self._at in self.state.ran:
            return True
        return self._at <= self.floor and not (bookmark and bookmark.seen < self._at)

    def advance(
        self,
        change: Change,
        timing: Timing,
        missed_until: int | None,
        most: int = 0,
    ) -> Steps[str | None]:
        """Move up to `at`, counting the instants up to `missed_until` that nobody took as missed.

        The latest few get records, or the latest `most`. Returns the name of the newest.
        """
        before, at, watch = self.seen, self._at, self.watch
        if watch and (
            watch.stored_seen > self.head.seen
            or watch.stored_born not in (None, self._stored_state.born)
        ):
            self.found_data_loss = True  # what ran since can't be known, so it isn't called missed
            self.seen = max(self.seen, at)
        if self.schedule != timing.digest or self.seen == NEVER:  # neither ever back-fills
            since = at if watch is None or watch.served_since is None else watch.served_since
            self.schedule, self.seen = timing.digest, max(self.seen, min(since, at))
            self._restart(self.seen)
        if watch and watch.added_again_at > self.seen:
            self.seen = watch.added_again_at
            self._restart(self.seen)
        has_leapt, newest = before != NEVER and self.seen > before, None
        if missed_until is None:
            has_leapt |= self.seen < at - 1 and bool(timing.gap(self.seen + 1, at - 1, 1)[0])
        elif self.seen < missed_until:
            most = max(1, min(MISSED_RECORDS, self._keep // 2), min(most, self._keep))
            latest, total = timing.gap(self.seen + 1, missed_until, most)
            has_leapt |= total > 0
            if total and not (self.pause or self.is_muted):
                newest = yield from self._record_missed(change, latest, total)
        self.seen = max(self.seen, at)
        if has_leapt:
            self._add_bookmark(Bookmark(before, self.claimed, self.seen, self.last_success))
        return newest

    def _restart(self, at: int) -> None:
        is_new = self.state.born is None
        self.state = self.state._replace(**{"born" if is_new else "since": at})  # type: ignore[arg-type]

    def _record_missed(self, change: Change, latest: list[int], total: int) -> Steps[str | None]:
        keys = [self.rows.runs + instant_name(instant) for instant in latest]
        rows = yield keys
        absent = [place for place, row in enumerate(rows) if row is None]
        if not absent:
            return None
        change.put.update({keys[place]: str(MISSED) for place in absent})
        if unwritten := total - len(latest):
            change.put[keys[absent[-1]]] = str(MISSED.amended(missed_before=unwritten))
        self.kept += len(absent)
        self.state = with_missed(
            self.state, latest[absent[-1]], latest[absent[0]], len(absent) + unwritten
        )
        return name_in_folder(keys[absent[0]])

    def _add_bookmark(self, bookmark: Bookmark) -> None:
        known = (*self.state.bookmarks, bookmark)
        older, recent = known[:-RECENT_BOOKMARKS], known[-RECENT_BOOKMARKS:]
        wide = sorted(older, key=lambda each: each.until - each.seen)[-WIDE_BOOKMARKS:]
        self.state = self.state._replace(bookmarks=(*wide, *recent))

    def count_as_caught_up(self, change: Change) -> None:
        """The instant `at` is running after all."""
        tally = self.state.missed
        if tally and tally.first <= self._at <= tally.last:
            first, last, total = tally
            if total == 2 and self._at in (first, last):  # so the one that is left is known
                first = last = first + last - self._at
            self._set_tally(change, Tally(first, last, total - 1))

    def hand_over_missed(
        self, change: Change, session: Session, instant: int | None = None
    ) -> None:
        """Turn the tally into news, unless one of its instants is after `at`, and so may yet run.

        The news names this `instant`, or else the latest.
        """
        tally = self.state.missed
        if tally and tally.last <= self._at:
            self._set_tally(change, None)
            key = self.rows.runs + instant_name(tally.last if instant is None else instant)
            session.leave_news(change, key, [News(key, str(MISSED), tally.total)])
            note_failure(change, self.rows)

    def _set_tally(self, change: Change, tally: Tally | None) -> None:
        self.state = self.state._replace(missed=tally if tally and tally.total else None)
        if self.state.missed is None and not self.rows.schedule:
            change.put[self.rows.recheck] = None

    @property
    def needs_trimming(self) -> bool:
        ahead = self._bookmark.records_ahead if self._bookmark else 0
        return self.kept > self._keep + (ahead or 0)

    def trim(self, change: Change) -> Steps[None]:
        """Drop the oldest records, but none that is running."""
        ahead = self._bookmark.records_ahead if self._bookmark else 0
        excess = self.kept - self._keep - (ahead or 0)
        oldest = self.oldest
        if oldest is None or len(oldest) != excess:
            oldest = yield whole_folder(self.rows.runs, excess)
        if any(row.startswith(Status.RUNNING) for _, row in oldest):
            # A long run's own skipped instants would push its record out as soon as it ends.
            further = yield whole_folder(self.rows.runs, excess + self._keep // 2 + 1)
            extra = further[excess:]
            oldest = further[:excess] + [r for r in extra if r[1].startswith(Status.SKIPPED)]
            oldest += extra[:1]
        found = {key: row for key, row in oldest if key not in change.put}
        change.expect.update(found)
        for key, record in (yield from settle(change, found.items())).items():
            if record.status != Status.RUNNING:
                change.put[key] = None
                self.kept -= 1
                if record.standing != Status.MISSED:  # an instant that never ran can't run twice
                    self._forget(int(name_in_folder(key)))

    def _forget(self, instant: int) -> None:
        self.floor = max(self.floor, instant)
        if any(each.seen < instant < each.until for each in self.state.bookmarks):
            bookmarks = tuple(
                each._replace(until=instant) if each.seen < instant < each.until else each
                for each in self.state.bookmarks
            )
            self.state = self.state._replace(bookmarks=bookmarks)

    def save(self, change: Change) -> None:
        seen, claimed, state = self.seen, self.claimed, self.state
        if self._bookmark:
            moved = self._bookmark._replace(seen=seen, claimed=claimed)
            state = state._replace(bookmarks=(*state.bookmarks, moved))
            seen, claimed = self.head.seen, self.head.claimed
        change.put[self.rows.head] = write_head(seen, claimed, self.floor, self.kept, self.schedule)
        if state is not self._stored_state:
            change.put[self.rows.state] = write_state(state)

    @property
    def has_news_to_save(self) -> bool:
        """Whether more has changed than `seen`, which isn't worth a write."""
        state = self.state
        if self._bookmark:
            stored = self._stored_state.bookmarks
            return self._bookmark not in stored or self.kept != self.head.kept
        return self.found_data_loss or state != self._stored_state

    def confirm(self, was_saved: bool) -> None:
        """Once the step is committed: remember how far the store has got."""
        if (watch := self.watch) is None or watch.served_since is None:
            return
        watch.stored_born = (self.state if was_saved else self._stored_state).born
        if was_saved:
            watch.stored_seen = self.head.seen if self._bookmark else self.seen
        else:  # a failover may yet drop a write that we only read, so note just that a head exists
            watch.stored_seen = min(self.head.seen, max(watch.stored_seen, NEVER + 1))
