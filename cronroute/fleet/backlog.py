"""`coalesce=False`: runs each missed instant within `catch_up`, oldest first, across replicas."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from cronroute.core.node import Node
from cronroute.core.plan import Group, groups_of
from cronroute.core.report import Report, Status
from cronroute.core.router import Router
from cronroute.errors import LockLost, StoreUnavailable
from cronroute.fleet.decision import INTERRUPTED
from cronroute.fleet.declarations import declared
from cronroute.fleet.format import NEVER, Tally, instant_name, name_in_folder, read_head, read_state
from cronroute.fleet.leases import is_held_by_backlog
from cronroute.fleet.records import settle
from cronroute.fleet.transactions import Steps, Transactions
from cronroute.runtime.clock import clock
from cronroute.stores.protocol import Change, Scan, Store

POLL_INTERVAL = 0.25
PAGE = 20


class _Look(NamedTuple):
    oldest: int | None
    must_wait: bool  # an earlier instant is going on, here or elsewhere
    tally: Tally | None


class Backlog:
    """One task's missed instants up to `until`, which a survey has recorded."""

    def __init__(self, router: Router, node: Node, until: int) -> None:
        self.reports: list[Report] = []
        self.has_waited = False
        self.error: StoreUnavailable | None = None
        self.left_over: Tally | None = None
        """Once it is worked off: the instants that can't run."""
        self._router = router
        self._node = node
        self._until = until
        self._tried: set[int] = set()

    async def work_off(
        self,
        store: Store,
        run: Callable[[int, list[Group]], Awaitable[Report]],
        is_stopping: Callable[[], bool],
    ) -> None:
        waited, cursor = 0.0, NEVER  # time spent running doesn't age the rest, but waiting does
        while not is_stopping():
            now = self._until + waited
            first = max(cursor, math.ceil(now - self._node.catch_up))
            look = await Transactions(store).result_of(partial(self._looking, first))
            if look.oldest is None and not look.must_wait:
                if cursor == NEVER:
                    self.left_over = look.tally
                    return
                cursor = NEVER  # once more from the start, as one may have been handed back
                continue
            self.has_waited = True
            if look.oldest is not None:
                report = await run(look.oldest, self._groups_at(look.oldest, now))
                for each in report.values():
                    if isinstance(each.error, StoreUnavailable | LockLost) and not each.attempts:
                        raise StoreUnavailable(
                            str(each.error)
                        )  # it is handed back, and still first
                if report:
                    self.reports.append(report)
                if report or not report.deferred:
                    self._tried.add(cursor := look.oldest)
                    continue
            began = clock().monotonic()
            await asyncio.sleep(POLL_INTERVAL)
            waited += 0 if look.must_wait else clock().monotonic() - began

    def _looking(self, first: int, _: Change) -> Steps[_Look]:
        rows, unsaved = declared(self._node).rows, Change({}, {}, {})
        lease, head, state_row = yield [rows.lease, rows.head, rows.state]
        state = read_state(state_row)
        if (yield from is_held_by_backlog(lease)):
            return _Look(None, True, state.missed)
        # The latest claim may not have started, and so is in no tally even if its process is dead.
        start = min(read_head(head).claimed, state.missed.first if state.missed else math.inf)
        start = max(start, first, state.resumed or NEVER)
        low, high = rows.runs + instant_name(start), rows.runs + instant_name(self._until + 1)
        wanted = (Status.MISSED, *(INTERRUPTED if self._node.task.idempotent else ()))
        while low < high and (page := (yield Scan(low, high, PAGE, False))):
            for key, record in (yield from settle(unsaved, page)).items():
                instant = int(name_in_folder(key))
                if record.queued:
                    return _Look(None, True, state.missed)
                if record.standing in wanted and instant not in self._tried:
                    return _Look(instant, False, state.missed)
            if len(page) < PAGE:
                break
            low = page[-1][0] + "!"
        return _Look(None, False, state.missed)

    def _groups_at(self, instant: int, now: float) -> list[Group]:
        """The task's group as it was at that instant, less the tasks that are past `catch_up`."""
        node = self._node
        fit: dict[str, Node] = {}
        for group in self._router.groups_at(instant, [node.bucket] if node.bucket else []):
            if any(job.node.name == node.name for job in group):
                for job in group:
                    if now - instant <= job.node.catch_up and fit.keys() >= set(job.after):
                        fit[job.node.name] = job.node
        return groups_of(fit) if node.name in fit else []
