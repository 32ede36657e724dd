"""After downtime: records the instants that were missed, and finds those still worth running."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from cronroute.errors import StoreUnavailable
from cronroute.ledger.instants import INTERRUPTED, Survey
from cronroute.ledger.transactions import Transactions
from cronroute.routing.node import Node
from cronroute.routing.plan import Group, groups_of
from cronroute.routing.report import Report, Status
from cronroute.routing.router import Router
from cronroute.stores.source import StoreSource, resolve_store

log = logging.getLogger("cronroute")


class CatchUp:
    """What one process knows of which tasks may have fallen behind."""

    def __init__(self, router: Router) -> None:
        self.behind: set[str] = set()
        self.served_since: dict[str, int] = {}
        self._router = router
        self._store_is_down = False
        self._unanswered: set[str] = set()  # their claims may have landed, to be given back

    def take_note(self, groups: Sequence[Group], report: Report | None) -> None:
        """Look again later at what may need another go. There is no report after a cancellation."""
        for group in groups:
            for job in group:
                name = job.node.name
                run = None if report is None else report[name]
                if run and run.status is Status.SUCCEEDED:
                    continue
                if run and isinstance(run.error, StoreUnavailable):
                    self._unanswered.add(name)
                if run is None or job.node.task.idempotent or name in self._unanswered:
                    self.behind.add(name)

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
        with self._router.lock:
            for node, survey in zip(nodes, surveys, strict=True):
                if survey.missed:
                    log.warning("%r missed %d of its instants", node.name, survey.missed)
                if self._may_yet_change(node, survey, now):
                    self.behind.add(node.name)
                else:
                    self._unanswered.discard(node.name)
                if survey.latest is not None and self._router.graph.nodes.get(node.name) is node:
                    self._consider(node, survey, now, due.setdefault(survey.latest, {}))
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

    def _consider(self, node: Node, survey: Survey, now: int, due: dict[str, Node]) -> None:
        instant = survey.latest or 0
        interrupted = survey.status in INTERRUPTED
        if node.name in due or not (interrupted or survey.status == Status.MISSED):
            return
        # A missed task needs its dependencies' results. An interrupted group runs again whole.
        needed = list(self._reach(node, instant, due, both_ways=interrupted))
        if all(
            now - instant <= other.catch_up > 0 and (other.task.idempotent or not interrupted)
            for other in needed
        ):
            due.update((other.name, other) for other in needed)

    def _reach(
        self, start: Node, instant: int, known: Collection[str], *, both_ways: bool
    ) -> Iterable[Node]:
        reached = {start.name: start}
        queue = [start]
        for node in queue:
            for name in (*node.after, *(node.dependents if both_ways else ())):
                other = self._router.graph.nodes[name]
                if name not in reached and name not in known and other.is_due(instant):
                    reached[name] = other
                    queue.append(other)
        return queue
