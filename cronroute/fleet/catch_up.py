"""After downtime: counts the instants that were missed, and finds those still worth running."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from cronroute.core.node import Node
from cronroute.core.plan import Group, groups_of
from cronroute.core.report import Status
from cronroute.core.router import Router
from cronroute.fleet.decision import INTERRUPTED
from cronroute.fleet.declarations import declared
from cronroute.fleet.format import Record, Tally, instant_name
from cronroute.fleet.news import warn_of_data_loss
from cronroute.fleet.progress import Progress, Watch
from cronroute.fleet.records import settle
from cronroute.fleet.session import Session
from cronroute.fleet.state import with_listing
from cronroute.fleet.transactions import Steps, Transactions
from cronroute.runtime.clock import clock
from cronroute.stores.protocol import Change, Store

ON_TIME = 5  # seconds late that an instant may be before it counts as missed
LONG_ABSENCE = 60  # a task that was removed for longer has missed nothing, even if no tick came
MOST_REMOVED = 10_000


class Survey:
    """A step that records what a task has missed up to `until`, and finds how it stands."""

    def __init__(self, node: Node, watch: Watch | None, until: int, keep: int) -> None:
        self.node = node
        self.latest = declared(node).timing.latest(until)
        self.status: str | None = None
        """That of its latest instant, unless that has no record, or can't run again."""
        self.tally: Tally | None = None
        self.progress: Progress | None = None
        self.was_saved = False
        self._watch, self._until, self._keep = watch, until, keep

    def __call__(self, change: Change) -> Steps[None]:
        node, until = self.node, self._until
        rows, timing = declared(node).rows, declared(node).timing
        key = rows.runs + instant_name(self.latest or 0)
        head, state, row = yield [rows.head, rows.state, key]
        self.progress = progress = Progress(rows, head, state, self._keep, until, clock().time())
        progress.watch = self._watch
        if progress.needs_loading:
            yield from progress.load(change)
        was_known, most = progress.schedule == timing.digest, 0
        if not node.coalesce:  # each that will run needs its record, and one more to announce
            window = max(progress.seen + 1, math.ceil(until - node.catch_up))
            most = 1 + timing.gap(window, until, 1)[1] if window <= until else 0
        newest = yield from progress.advance(change, timing, until, most)
        if newest:
            progress.state = with_listing(change, rows, progress.state, newest)
        if newest and progress.needs_trimming:
            yield from progress.trim(change)
        self.was_saved = bool(newest) or progress.has_news_to_save
        if self.was_saved:
            progress.save(change)
        self.status, self.tally = None, progress.state.missed
        may_run = (
            self.latest is not None
            and (was_known or newest)
            and progress.claimed <= self.latest
            and (progress.state.since or 0) <= self.latest
            and not (progress.state.paused or progress.state.paused_upstream)
        )
        if may_run:
            records = yield from settle(change, [(key, change.put.get(key, row))])
            self.status = records[key].standing if records else None


class Overdue(NamedTuple):
    groups: dict[int, list[Group]]
    """By instant, what to run now."""
    backlogged: list[Node]
    """Tasks with `coalesce=False` that have missed instants."""
    hopeless: dict[Node, Tally | None]
    """Tasks whose missed instants will never run, and so are to be announced."""


class CatchUp:
    """What one process knows of which tasks may have fallen behind."""

    def __init__(self, router: Router, is_serving: bool) -> None:
        self.to_recheck: set[str] = set()
        self.watches: dict[str, Watch] = {}
        self.on_change: Callable[[], object] = lambda: None  # called from any thread
        self._router = router
        self._is_serving = is_serving
        self._changed_at: dict[str, int] = {}
        self._removed_at: dict[str, float] = {}  # or -inf, once a tick has passed without it
        with router.lock:
            router.watchers.append(self._note_change)
            self._changed_at = dict.fromkeys(router.graph.nodes, math.floor(clock().time()))

    def close(self) -> None:
        with self._router.lock:
            self._router.watchers.remove(self._note_change)

    def mark_for_recheck(self, name: str) -> None:
        self.to_recheck.add(name)
        self.on_change()

    def _note_change(self, name: str) -> None:
        self._changed_at[name] = now = math.floor(clock().time())
        if name not in self._router.graph.nodes:
            self._removed_at.setdefault(name, now)
            if len(self._removed_at) > MOST_REMOVED:
                del self._removed_at[next(iter(self._removed_at))]
        self.on_change()

    def apply_changes(self) -> list[tuple[Node, int]]:
        """The scheduled tasks that were added or replaced since the last call, and when.

        One that was removed and added again in between has not been away.
        """
        if not self._changed_at:
            return []
        added = []
        with self._router.lock:
            changes, self._changed_at = self._changed_at, {}
            for name, at in changes.items():
                node = self._router.graph.nodes.get(name)
                if node is None or not node.schedules:
                    self.watches.pop(name, None)
                    if name in self._removed_at:
                        self._removed_at[name] = -math.inf
                    continue
                away = at - self._removed_at.pop(name, at)
                if self._is_serving:
                    self.watches.setdefault(name, Watch()).served_since = at
                if away > (math.inf if self._is_serving else LONG_ABSENCE) or away == math.inf:
                    self.watches.setdefault(name, Watch()).added_again_at = at
                self.to_recheck.add(name)
                added.append((node, at))
        return added

    async def survey(self, store: Store, nodes: Sequence[Node], until: int) -> list[Survey]:
        surveys = [Survey(n, self.watches.get(n.name), until, store.keep) for n in nodes]
        await Transactions(store).run(surveys)
        for each in surveys:
            if each.progress:
                each.progress.confirm(each.was_saved)
        if any(each.progress and each.progress.found_data_loss for each in surveys):
            warn_of_data_loss(store)
        return surveys

    async def overdue(self, store: Store, now: int, leave_out: Collection[str] = ()) -> Overdue:
        """Look at the tasks that are marked for a recheck. They stay marked if that fails."""
        names, self.to_recheck = self.to_recheck, set()
        known = self._router.graph.nodes
        nodes = [n for name in names - {*leave_out} if (n := known.get(name)) and n.schedules]
        try:
            surveys = await self.survey(store, nodes, now)
        except BaseException:
            self.to_recheck |= names
            raise
        due: dict[int, dict[str, Node]] = {}
        unfit: set[tuple[int, str]] = set()
        found = Overdue({}, [], {})
        with self._router.lock:
            surveys = [each for each in surveys if known.get(each.node.name) is each.node]
            for each in surveys:
                if each.tally and not each.node.coalesce:
                    found.backlogged.append(each.node)
                elif each.latest is not None:
                    self._consider(each, now, due.setdefault(each.latest, {}), unfit)
        for each in surveys:
            name = each.node.name
            if each.tally and each.node.coalesce and name not in due.get(each.latest or 0, ()):
                if now - each.tally.last > ON_TIME:
                    found.hopeless[each.node] = each.tally
                else:  # its own claim may be on its way
                    self.to_recheck.add(name)
        found.groups.update((at, groups_of(members)) for at, members in due.items() if members)
        return found

    def _consider(
        self, survey: Survey, now: int, due: dict[str, Node], unfit: set[tuple[int, str]]
    ) -> None:
        """Add a task to `due` with all that it needs, if they may all run.

        A missed task needs its dependencies' results. An interrupted group runs again whole.
        """
        start, instant = survey.node, survey.latest or 0
        interrupted = survey.status in INTERRUPTED
        if start.name in due or not (interrupted or survey.status == Status.MISSED):
            return
        needed_by: dict[str, str | None] = {start.name: None}
        queue = [start]
        for node in queue:
            fits = now - instant <= node.catch_up > 0 and (node.task.idempotent or not interrupted)
            if not fits or (instant, node.name) in unfit:
                name: str | None = node.name
                while name is not None:  # so that no later walk comes this way
                    unfit.add((instant, name))
                    name = needed_by[name]
                return
            for name in (*node.after, *(node.dependents if interrupted else ())):
                other = self._router.graph.nodes[name]
                if name not in needed_by and name not in due and other.is_due(instant):
                    needed_by[name] = node.name
                    queue.append(other)
        due.update((node.name, node) for node in queue)


async def give_up_on(session: Session, tallies: Mapping[Node, Tally | None], now: int) -> None:
    """Turn these tasks' missed instants into the session's news, unless more have come since."""

    def giving_up(node: Node, change: Change) -> Steps[None]:
        rows, timing = declared(node).rows, declared(node).timing
        head, state = yield [rows.head, rows.state]
        progress = Progress(rows, head, state, session.store.keep, now, clock().time())
        tally, instant = progress.state.missed, None
        if tally is None or tallies[node] not in (None, tally):
            return
        if not node.coalesce:  # its latest ones have run
            (row,) = yield [rows.runs + instant_name(tally.first)]
            has_run = row is not None and Record.read(row).standing != Status.MISSED
            instant = timing.latest(tally.first - has_run)
        progress.hand_over_missed(change, session, instant)
        progress.save(change)

    await session.commit(*(partial(giving_up, node) for node in tallies))
