"""One handler's part in a fleet. Only a handler that has a store or a lock needs one."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from cronroute.core.execute import Execution
from cronroute.core.occurrence import Occurrence
from cronroute.core.plan import Group
from cronroute.core.report import Report
from cronroute.core.router import Router
from cronroute.core.triggers import Tick
from cronroute.errors import StoreUnavailable
from cronroute.fleet.due import Agenda
from cronroute.fleet.ledger import Ledger
from cronroute.fleet.recovery import Findings, LossWatch, sweep
from cronroute.fleet.session import DEFAULT_TTL
from cronroute.fleet.unscheduled import claim_groups
from cronroute.runtime.clock import clock
from cronroute.runtime.failures import log
from cronroute.runtime.places import Places
from cronroute.stores.source import StoreSource

Wake = Callable[[str | None], object]


class Replica:
    def __init__(
        self, router: Router, places: Places, new_execution: Callable[[], Execution]
    ) -> None:
        self.router = router
        self.new_execution = new_execution
        self.servers: dict[Wake, Any] = {}
        """For each serve() in this process, the way to wake it, and its `env`."""
        self.places = places
        self._swept_at = -math.inf
        self._is_store_down = False

    def ledger(self, env: Any, invocation: object = None) -> Ledger:
        return Ledger(self.router.graph.nodes, env, invocation)

    @cached_property
    def agenda_of_ticks(self) -> Agenda:
        """What it remembers from one tick to the next."""
        return Agenda(self.router)

    def env_or_served(self, env: Any) -> Any:
        """A call that is given no `env` has the one that this process serves with."""
        return next(iter(list(self.servers.values())), None) if env is None else env

    def wake_servers(self, task: str | None = None) -> None:
        """Have them look at a task in code, or with None at the stored schedules."""
        for wake in list(self.servers):
            wake(task)

    async def sweep(
        self, main: StoreSource | None, ledger: Ledger, watch: LossWatch | None = None
    ) -> Findings | None:
        """Sweep the handler's store and its locks' stores. Returns what the first holds."""
        self._swept_at = clock().monotonic()
        findings = None if main is None else await sweep(ledger.store(main), ledger, watch)
        locks = [lock for n in list(self.router.graph.locked.values()) for lock in n.stack.locks]
        swept = set() if main is None else {id(ledger.store(main))}
        for lock in locks:
            try:
                if id(store := ledger.store(lock.store)) not in swept:
                    swept.add(id(store))
                    await sweep(store, ledger)
            except StoreUnavailable as error:  # it must not stop the tasks that don't need it
                self._note_outage(error)
        return findings

    async def try_to_sweep(self, main: StoreSource | None, ledger: Ledger) -> Findings | None:
        try:
            findings = await self.sweep(main, ledger)
        except StoreUnavailable as error:
            self._note_outage(error)
            return None
        self._is_store_down &= findings is None
        return findings

    async def _sweep_aside(self, store: StoreSource | None, env: Any) -> None:
        ledger = self.ledger(env)
        try:
            await self.try_to_sweep(store, ledger)
        finally:
            await ledger.close()

    def _note_outage(self, error: StoreUnavailable) -> None:
        if not self._is_store_down:
            log.error("can't look for missed or lost runs, and will try again: %s", error)
        self._is_store_down = True

    async def run(
        self,
        store: StoreSource | None,
        occurrence: Occurrence,
        groups: Sequence[Group],
        execution: Execution,
        on_claimed: Callable[[], object] | None = None,
    ) -> Report:
        """Run an event, a fire or a rerun. With no store, only the tasks' locks claim anything."""
        execution.ledger = ledger = self.ledger(occurrence.env)
        try:
            if store is None and isinstance(occurrence.trigger, Tick):
                await self.try_to_sweep(None, ledger)
            elif clock().monotonic() - self._swept_at >= DEFAULT_TTL:
                # A handler that gets no ticks must still announce its lost runs.
                self._swept_at = clock().monotonic()
                ledger.spawn(self._sweep_aside(store, occurrence.env))
            await claim_groups(ledger, store, occurrence, groups, execution)
        except BaseException:
            await ledger.close()
            raise
        if on_claimed:
            _when_sure_to_run(ledger, occurrence, groups, on_claimed)
        await execution.run()
        return occurrence.report


def _when_sure_to_run(
    ledger: Ledger, occurrence: Occurrence, groups: Sequence[Group], callback: Callable[[], object]
) -> None:
    """Call it once the first tasks hold their keys, unless any task has been turned away."""
    jobs = [job for group in groups for job in group]
    refused = {t.node.name: t.outcome for t in ledger.open_tickets if t.outcome} | {
        name: outcome
        for name, outcome in occurrence.settled.items()
        if outcome.elsewhere or outcome.is_echo
    }
    if len(refused) == len(jobs) or any(each.deferred or each.error for each in refused.values()):
        return
    awaited_locks = {
        (job.node.name, id(lock))
        for job in jobs
        if not (job.after or job.node.name in occurrence.settled)
        for lock in job.node.stack.locks
    }

    def note_lock(task: str, lock: object) -> None:
        awaited_locks.discard((task, id(lock)))
        if not awaited_locks:
            callback()

    ledger.on_lock_taken = note_lock
    note_lock("", None)
