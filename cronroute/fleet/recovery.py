"""Finds the runs of processes that have died, and notices when a store has lost data."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from cronroute.fleet.cursor import ON_TIME
from cronroute.fleet.format import (
    IN_FLIGHT,
    NEVER,
    NOBODY,
    PENDING,
    PROGRESS_KEY,
    RECHECK,
    TASKS_WITH_SCHEDULES,
    News,
    Progress,
    Record,
    TaskRows,
    name_in_folder,
    owner_of_in_flight,
    read_in_flight,
    session_key,
    starting_with,
    unescape,
    whole_folder,
)
from cronroute.fleet.ledger import Ledger
from cronroute.fleet.plan import INTERRUPTED
from cronroute.fleet.records import ask_for_a_look, hand_over, note_problem, without_owner
from cronroute.fleet.session import Session, still_recording
from cronroute.fleet.transactions import Steps, Transactions
from cronroute.runtime.clock import clock
from cronroute.runtime.failures import log
from cronroute.stores.protocol import Change, Store

MOST_ROWS = 20_000
LONGEST_DOUBT = 60  # seconds for which a loss that ends in the future is kept


class LossWatch:
    """Serving replicas raise a count in the store as they claim. If it falls, data has been lost.

    Nobody can then know what became of the instants in between, so they aren't run or announced.
    """

    def __init__(self, on_loss: Callable[[], object]) -> None:
        self.lost: tuple[int, int] | None = None
        self.writes = 0  # the highest count that has been read
        self._noted: tuple[int, int] | None = None  # the latest loss, even while it is in doubt
        self._believed_at = clock().monotonic()
        self._last_seen_whole = NEVER
        self._on_loss = on_loss

    def note(self, row: str | None, at_least: int) -> None:
        """`at_least` is `writes` from before the row was asked for, as replies can overtake."""
        progress = Progress.read(row)
        if progress.writes >= at_least:
            self.writes = max(self.writes, progress.writes)
            self._last_seen_whole = now = int(clock().time() + clock().lead)
            self._weigh(max(filter(None, (self._noted, progress.lost)), default=None, key=max), now)
        elif at_least == self.writes:
            self.writes = progress.writes
            self._weigh((progress.written_at, self._last_seen_whole), self._last_seen_whole)
            log.error(
                "the store has lost data: it was emptied, or went back to an older copy. History"
                " has a hole, and the latest instant may run twice."
            )
            self._on_loss()

    def _weigh(self, noted: tuple[int, int] | None, now: int) -> None:
        """If it ends in the future, a clock was ahead then or is behind now. Time tells which."""
        self.lost = noted if noted and noted[1] <= now + ON_TIME else None
        if self.lost:
            self._believed_at = clock().monotonic()
        self._noted = noted if clock().monotonic() < self._believed_at + LONGEST_DOUBT else None

    def checking(self, change: Change) -> Steps[None]:
        at_least = self.writes
        self.note((yield [PROGRESS_KEY])[0], at_least)

    def counting(self, now: int, change: Change) -> Steps[None]:
        yield from self.checking(change)
        progress = Progress.read(change.expect[PROGRESS_KEY])
        if (progress.written_at, progress.lost) != (now, self._noted):
            change.put[PROGRESS_KEY] = str(Progress(progress.writes + 1, now, self._noted))


class Findings(NamedTuple):
    notices: dict[str, str]
    """The tasks in code that need a look, each with a value that tells notices apart."""
    in_flight: list[str]
    indexes: dict[str, str]
    """The tasks that have stored schedules, each with its row in `scheduled-tasks/`."""
    has_pending: bool


async def sweep(store: Store, ledger: Ledger, watch: LossWatch | None = None) -> Findings:
    """One call to the store, if nothing is in flight. The ledger announces what is found."""
    findings = await look_around(view := Transactions(store), watch, [IN_FLIGHT, RECHECK])
    if orphans := await _orphans(view, findings.in_flight):
        session = ledger.session(store)
        await session.commit(*(partial(_adopting, session, key) for key in orphans))
        ledger.announce_news()
        return findings._replace(notices=(await look_around(view, None, [RECHECK])).notices)
    return findings


async def look_around(view: Transactions, watch: LossWatch | None, folders: list[str]) -> Findings:
    """Read these folders, and what concerns stored schedules."""
    folders = folders + [TASKS_WITH_SCHEDULES] * getattr(view.store, "atomic", True)
    scans = {each: whole_folder(each, MOST_ROWS) for each in folders}
    if hasattr(view.store, "insert_in"):
        scans[PENDING] = whole_folder(PENDING, 1)
    if watch:
        scans[PROGRESS_KEY] = starting_with(PROGRESS_KEY, 1)
    at_least = watch.writes if watch else 0
    found = dict(zip(scans, map(dict, await view.scan(list(scans.values()))), strict=True))
    if watch:
        watch.note(found[PROGRESS_KEY].get(PROGRESS_KEY), at_least)
    notices, indexes = (
        {unescape(name_in_folder(key)): row for key, row in found.get(folder, {}).items()}
        for folder in (RECHECK, TASKS_WITH_SCHEDULES)
    )
    return Findings(notices, list(found.get(IN_FLIGHT, ())), indexes, bool(found.get(PENDING)))


async def _orphans(view: Transactions, keys: list[str]) -> list[str]:
    """Those of these rows in `in-flight/` whose session has died."""
    # After an outage, this process knows better than that what became of its own runs.
    own = {session.id for session in list(still_recording) if session.store is view.store}
    owners = list({owner_of_in_flight(key) for key in keys} - own)
    sessions = await view.read([session_key(owner) for owner in owners]) if owners else []
    dead = {owner for owner, is_alive in zip(owners, sessions, strict=True) if not is_alive}
    return [key for key in keys if owner_of_in_flight(key) in dead]


def _adopting(session: Session, key: str, change: Change) -> Steps[None]:
    """Mark the runs that a dead session listed in this row, and make its news ours."""
    owner = owner_of_in_flight(key)
    row, is_alive = yield [key, session_key(owner)]
    if row is None or is_alive:
        return
    keys, news = read_in_flight(row)
    keys = list(dict.fromkeys(keys))
    found = {k: Record.read(text) for k, text in zip(keys, (yield keys), strict=True) if text}
    unended = {
        record_key: record
        for record_key, record in found.items()
        if record.owner == owner and (record.is_unfinished or record.status in INTERRUPTED)
    }
    tasks = {record_key: TaskRows.of_record(record_key) for record_key in unended}
    yield [rows.head for record_key, rows in tasks.items() if unended[record_key].is_unfinished]
    for record_key, record in unended.items():
        ended, rows = without_owner(record) if record.is_unfinished else record, tasks[record_key]
        if ended.owner == NOBODY:
            yield from hand_over(change, session, record_key, record)
        elif not record.get("announced"):  # the session may have listed it in a second row too
            news.append(News(record_key, str(ended)))
            change.put[record_key] = str(ended.amended(announced=True))
            note_problem(change, rows)
            if record_key.startswith(rows.runs):
                ask_for_a_look(change, rows)
    change.put[key] = None
    if news:
        session.leave_news(change, key, news)
