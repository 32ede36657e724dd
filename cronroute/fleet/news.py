"""Bad news is announced at least once: it stays in the store until someone has told it."""

import asyncio
from collections.abc import Coroutine, Mapping
from contextlib import suppress
from typing import Any

from cronroute.core.announce import announce
from cronroute.core.context import Context
from cronroute.core.node import Node
from cronroute.core.occurrence import Occurrence, Once
from cronroute.core.report import Run
from cronroute.core.triggers import RERUN, Event, Tick
from cronroute.errors import StoreUnavailable
from cronroute.fleet.format import News, Record, read_in_flight
from cronroute.fleet.records import run_of
from cronroute.fleet.session import Session
from cronroute.fleet.transactions import Transactions
from cronroute.runtime.failures import log
from cronroute.runtime.tasks import cancel_and_wait
from cronroute.stores.protocol import Store


class Announcements:
    """Announces news beside other work. The end of its `async with` block waits for that."""

    def __init__(self, nodes: Mapping[str, Node], env: Any) -> None:
        self._nodes = nodes
        self._env = env
        self._tasks: list[asyncio.Task[Any]] = []
        self._sessions: list[Session] = []

    def __bool__(self) -> bool:
        return bool(self._tasks or self._sessions)

    def add(self, session: Session) -> None:
        """Announce what this session's steps have left, and see it closed."""
        self._sessions.append(session)
        if session.unannounced:
            self._tasks.append(announce_news(session, self._nodes, self._env))

    def run(self, work: Coroutine[Any, Any, object]) -> None:
        """Start work that may find news."""
        self._tasks.append(asyncio.create_task(work))

    async def finish(self) -> None:
        try:
            for task in self._tasks:  # it may grow meanwhile
                await asyncio.wait([task])
            for session in self._sessions:
                await session.wait_until_written()
        finally:
            await cancel_and_wait(self._tasks)

    async def __aenter__(self) -> "Announcements":
        return self

    async def __aexit__(self, kind: object, *_: object) -> None:
        if self:
            await (self.finish() if kind is None else cancel_and_wait(self._tasks))


def announce_news(session: Session, nodes: Mapping[str, Node], env: Any) -> "asyncio.Task[None]":
    """Start to announce what the session's steps have left. It stays open until that is done."""
    keys, session.unannounced = sorted(session.unannounced), set()

    async def tell() -> None:
        # Read back, since only the store knows which attempts of which steps were committed.
        with suppress(StoreUnavailable):
            rows = await Transactions(session.store).read(keys)
            news = [each for row in rows if row for each in read_in_flight(row)[1]]
            await asyncio.gather(*(_announce(each, nodes, env) for each in news))
            session.forget_news([key for key, row in zip(keys, rows, strict=True) if row])

    session.enter()
    task = asyncio.create_task(tell())
    task.add_done_callback(lambda _: session.leave())
    return task


async def _announce(news: News, nodes: Mapping[str, Node], env: Any) -> None:
    run = run_of(news.key, Record.read(news.record))
    node = nodes.get(run.task)
    await announce(Context(_occurrence_of(run, env), node) if node else None, run, news.total)


def _occurrence_of(run: Run, env: Any) -> Occurrence:
    at = run.scheduled_at.timestamp()
    if run.source == Tick.source:
        occurrence = Occurrence.of_instant(Tick(at=run.scheduled_at), int(at), env, run.schedule_id)
    elif run.source == RERUN:
        occurrence = Occurrence.of_instant(Event(RERUN, run.event), int(at), env, run.schedule_id)
    else:
        event = Event(run.source, run.event, id=run.event_id)
        occurrence = Occurrence.of_event(event, at, env, Once.UNTIL_SUCCESS)
    occurrence.trace_id = run.trace_id or occurrence.trace_id
    return occurrence


def warn_of_data_loss(store: Store) -> None:
    log.error(
        "%r has lost data: it was emptied, or went back to an older copy. History has a hole, and"
        " the latest instant may run twice.",
        store,
    )
