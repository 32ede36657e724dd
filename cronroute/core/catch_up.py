"""After downtime: records the instants that were missed, and finds those still worth running."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection
from typing import Any

from cronroute.core.node import Node
from cronroute.core.plan import Group, groups_of
from cronroute.core.report import Run, Status
from cronroute.core.router import Router
from cronroute.errors import StoreUnavailable
from cronroute.fleet.claims import Claim
from cronroute.fleet.instants import INTERRUPTED, Survey
from cronroute.fleet.transactions import Transactions
from cronroute.stores.source import StoreSource, resolve_store

log = logging.getLogger("cronroute")


class CatchUp:
    """What one process knows of which tasks may have fallen behind."""

    def __init__(self, router: Router) -> None:
        self.behind: set[str] = set()
        self.served_since: dict[str, int] = {}
        self.on_behind: Callable[[], object] = lambda: None
        self._router = router
        self._store_is_down = False
        self._unanswered: set[str] = set()  # their claims may have landed, to be given back

    def take_note(self, node: Node, run: Run, refusal: Claim | None, late: bool) -> None:
        """After a run that didn't succeed here: look again if it may need another go."""
        if isinstance(run.error, StoreUnavailable):
            self._unanswered.add(node.name)
        elif refusal and refusal.busy:
            if (
                not node.task.idempotent
                and refusal.earlier
                and refusal.earlier.status != Status.MISSED
            ):
                return
        elif not node.task.idempotent or (refusal and late):
            return
        self.behind.add(node.name)
        self.on_behind()

    async def overdue(
        self, source: StoreSource, env: Any, now: int, leave_out: Collection[str] = ()
    ) -> dict[int, list[Group]]:
        """By instant, the groups to run now for the tasks that are behind."""
        names, self.behind = self.behind, set()
        nodes = [
            node
            for name in names
            if name not in leave_out and (node := self._router.graph.nodes.get(name))
            if node.schedules
        ]
        if not nodes:
            return {}
        try:
            surveys = await self._survey(source, env, nodes, now)
        except BaseException as error:
            self.behind |= names
            if not isinstance(error, StoreUnavailable):
                raise
            if not self._store_is_down:
                log.error("can't look for missed runs, and will try again: %s", error)
            self._store_is_down = True
            return {}
        self._store_is_down = False
        due: dict[int, dict[str, Node]] = {}
        unfit: set[tuple[int, str]] = set()
        with self._router.lock:
            for node, survey in zip(nodes, surveys, strict=True):
                if survey.missed:
                    log.warning("%r missed %d of its instants", node.name, survey.missed)
                if survey.found_lost:
                    log.error("%r lost its latest run: its process died or froze", node.name)
                if self._may_yet_change(node, survey, now):
                    self.behind.add(node.name)
                else:
                    self._unanswered.discard(node.name)
                if survey.latest is not None and self._router.graph.nodes.get(node.name) is node:
                    self._consider(node, survey, now, due.setdefault(survey.latest, {}), unfit)
        return {instant: groups_of(members) for instant, members in due.items() if members}

    def _may_yet_change(self, node: Node, survey: Survey, now: int) -> bool:
        """A running task's process may die, and a claim that seems lost may be given back."""
        if now - (survey.latest or 0) > node.catch_up:
            return False
        if node.name in self._unanswered:
            return survey.status in (Status.RUNNING, Status.LOST)
        return node.task.idempotent and survey.status == Status.RUNNING

    async def _survey(
        self, source: StoreSource, env: Any, nodes: list[Node], now: int
    ) -> list[Survey]:
        store = resolve_store(source, env)
        surveys = [
            Survey(node.stored[0], node.timing(self.served_since), now, store.keep)
            for node in nodes
        ]
        await Transactions(store).run(surveys)
        return surveys

    def _consider(
        self,
        start: Node,
        survey: Survey,
        now: int,
        due: dict[str, Node],
        unfit: set[tuple[int, str]],
    ) -> None:
        """Add a task to `due` with all that it needs, if they may all run.

        A missed task needs its dependencies' results. An interrupted group runs again whole.
        """
        instant, interrupted = survey.latest or 0, survey.status in INTERRUPTED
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
