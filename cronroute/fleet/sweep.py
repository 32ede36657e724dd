"""Finds the runs of processes that have died, and takes over announcing them."""

from functools import partial
from typing import NamedTuple

from cronroute.core.report import Status
from cronroute.fleet.decision import INTERRUPTED
from cronroute.fleet.format import (
    FAILED_TICKS,
    IN_FLIGHT,
    RECHECK,
    TASKS_WITH_SCHEDULES,
    News,
    Record,
    TaskRows,
    instant_name,
    name_in_folder,
    owner_of_in_flight,
    read_in_flight,
    session_key,
    unescape,
    whole_folder,
)
from cronroute.fleet.news import Announcements
from cronroute.fleet.session import DEFAULT_TTL, Session
from cronroute.fleet.state import ask_for_recheck, hand_back, note_failure
from cronroute.fleet.transactions import Steps, Transactions
from cronroute.runtime.text import new_id
from cronroute.stores.protocol import Change, Scan, Store

MOST_ROWS = 20_000


class Findings(NamedTuple):
    notices: dict[str, str]
    """The tasks that may need catching up, each with a value that tells notices apart."""
    has_runs_in_flight: bool
    tasks_with_schedules: list[str]
    failed_tick: str | None


async def sweep(store: Store, announcements: Announcements, tick: int | None = None) -> Findings:
    """One call to the store, if nothing is in flight."""
    view = Transactions(store)
    scans = [whole_folder(each, MOST_ROWS) for each in (IN_FLIGHT, RECHECK, TASKS_WITH_SCHEDULES)]
    if tick is not None:
        key = FAILED_TICKS + instant_name(tick)
        scans.append(Scan(key, key + "!", 1, False))
    in_flight, recheck, with_schedules, *failed = await view.scan(scans)
    notices = {unescape(name_in_folder(key)): owner for key, owner in recheck}
    if in_flight:
        owners = list({owner_of_in_flight(key) for key, _ in in_flight})
        sessions = await view.read([session_key(owner) for owner in owners])
        dead = {owner for owner, is_alive in zip(owners, sessions, strict=True) if not is_alive}
        if orphans := [key for key, _ in in_flight if owner_of_in_flight(key) in dead]:
            session = Session(store, new_id(), DEFAULT_TTL)
            try:
                await session.commit(*(partial(_adopting, session, k, notices) for k in orphans))
                announcements.add(session)
            finally:
                session.leave()
    tasks = [unescape(name_in_folder(key)) for key, _ in with_schedules]
    return Findings(
        notices, bool(in_flight), tasks, failed[0][0][1] if failed and failed[0] else None
    )


def _adopting(session: Session, key: str, notices: dict[str, str], change: Change) -> Steps[None]:
    """Settle the runs that a dead session listed in this row, and make its news ours."""
    owner = owner_of_in_flight(key)
    row, is_alive = yield [key, session_key(owner)]
    if row is None or is_alive:
        return
    keys, news = read_in_flight(row)
    keys = list(dict.fromkeys(keys))
    found = {k: Record.read(text) for k, text in zip(keys, (yield keys), strict=True) if text}
    unended = {
        k: record
        for k, record in found.items()
        if record.owner == owner and record.status in (Status.RUNNING, *INTERRUPTED)
    }
    tasks = {k: TaskRows.of_record(k) for k in unended}
    queued = [k for k, record in unended.items() if record.queued]
    states = yield [tasks[k].state for k in queued]
    for k, state in zip(queued, states, strict=True):
        hand_back(change, k, tasks[k], state)
    for k, record in unended.items():
        if not record.queued and "announced" not in record.details:
            if record.status == Status.RUNNING:
                record = record._replace(status=Status.LOST)
            news.append(News(k, str(record)))
            # The session may have listed it in a second row too.
            change.put[k] = str(record.amended(announced=True))
            note_failure(change, tasks[k])
        if k.startswith(tasks[k].runs) and (
            notice := ask_for_recheck(change, tasks[k], int(name_in_folder(k)))
        ):
            notices[tasks[k].name] = notice
    change.put[key] = None
    if news:
        session.leave_news(change, key, news)
