"""A tick with a store: it sweeps up after dead processes, and makes passes until its work ends."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from cronroute.core.announce import log_run
from cronroute.core.node import Node
from cronroute.core.occurrence import Occurrence
from cronroute.core.report import Report, Run, Status, merge_reports
from cronroute.core.router import Route
from cronroute.core.triggers import Tick
from cronroute.errors import StoreUnavailable
from cronroute.fleet.definitions import apply_pending
from cronroute.fleet.due import Agenda, Due, read_fronts, without_repeats
from cronroute.fleet.index import check_some, check_to_make
from cronroute.fleet.records import moment
from cronroute.fleet.recovery import Findings
from cronroute.fleet.replica import Replica
from cronroute.fleet.scheduler import Scheduler
from cronroute.fleet.transactions import Transactions
from cronroute.runtime.failures import explain
from cronroute.stores.d1 import D1Store
from cronroute.stores.protocol import Store
from cronroute.stores.source import StoreSource

MOST_IN_A_TICK = 1000  # stored schedules
CHECKED_IN_A_TICK = 200  # entries that one tick corrects

# A Worker on the free plan may make 50 queries, and a run whose outcome can't be written is lost.
# So a tick counts on the worst: that no two runs start or end close enough to share a query.
D1_QUERIES = 40  # the rest are for the sweep, and for the tasks that have schedules in code
QUERIES_FOR_A_ROUND = 10  # to read and claim entries, trim their records and announce news
QUERIES_FOR_A_CHECK = 8
QUERIES_FOR_A_PASS = 8
QUERIES_FOR_A_LATE_START = 3
QUERIES_FOR_A_LOCK = 6


async def run_tick(
    replica: Replica, store: StoreSource, tick: Tick, route: Route, env: Any
) -> Report:
    """Run its own groups, what it catches up on, and the stored schedules that are due."""
    ledger, agenda, ended = replica.ledger(env), replica.agenda_of_ticks, list[Occurrence]()
    scheduler = Scheduler(replica, agenda, store, env, tick)
    scheduler.on_report = ended.append
    failures: list[Report] = []
    try:
        if findings := await replica.try_to_sweep(store, ledger):
            agenda.heed(findings.notices)
        in_code = _due_in_code(agenda, route, scheduler.now())
        is_d1 = findings is not None and isinstance(ledger.store(store), D1Store)
        allowance = Allowance(is_d1, replica.router.graph.is_limited)
        scheduler.may_pass_again = allowance.spend_on_a_pass
        if findings and (findings.indexes or findings.has_pending):
            failures = await _with_stored(
                scheduler, in_code, ledger.store(store), findings, allowance
            )
        else:
            scheduler.start(in_code)
        await scheduler.finish()
    except BaseException:
        await scheduler.cancel()
        raise
    finally:
        await ledger.close()
    return _report_of(route, ended, failures)


def _due_in_code(agenda: Agenda, route: Route, now: int) -> list[Due]:
    instant, asked = route.instant, dict[str, Due]()
    for group in route.groups:
        # A tick for one schedule runs no other's instants, so it looks only at its groups.
        nodes = [job.node for job in group]
        nodes = agenda.router.family(nodes[0]) if route.is_for_all else nodes
        earlier = asked.get(nodes[0].name)
        groups = [*earlier.asked, group] if earlier else [group]
        asked[nodes[0].name] = Due(nodes, instant, instant, groups)
    others = agenda.take_due(instant) if route.is_for_all else []
    others += agenda.take_looks(instant if route.is_for_all else now)
    return without_repeats([*asked.values(), *(due._replace(at=None) for due in others)])


async def _with_stored(
    scheduler: Scheduler, in_code: list[Due], store: Store, findings: Findings, allowance: Allowance
) -> list[Report]:
    """Take the oldest stored schedules that are due, up to a limit. The rest stay due."""
    router, now = scheduler.agenda.router, scheduler.now()
    view, tasks = Transactions(store), list(findings.indexes)
    has_more = [True]
    scheduler.on_more_stored = lambda: has_more.append(True)
    try:
        if findings.has_pending:
            tasks = list({*tasks, *await apply_pending(view, router)})
        chains = [chain for task in tasks if (chain := router.chain(task))]
        for chain in chains:
            row = findings.indexes.get(chain[0].name)
            if row and (check := check_to_make(row, now)) and allowance.spend_on_check():
                await check_some(view, chain, row, check, now, CHECKED_IN_A_TICK)
        while has_more and allowance.is_left:
            has_more.clear()
            fronts = await read_fronts(view, chains, now, allowance.entries, set())
            dues = sorted((d for front in fronts for d in front.dues), key=lambda d: d.at or 0)
            minute = now - now % 60
            stored = [due._replace(found_at=minute) for due in without_repeats(dues)]
            scheduler.start([*in_code, *allowance.spend_on(stored)])
            in_code = []
            await scheduler.finish()
    except StoreUnavailable as error:
        runs = [Run(t, moment(now), Status.FAILED, explain(error), error=error) for t in tasks]
        for run in runs:
            log_run(run)
        return [Report({run.task: run}) for run in runs]
    finally:
        scheduler.start(in_code)
    return []


def _report_of(route: Route, ended: list[Occurrence], failures: list[Report]) -> Report:
    in_code = sorted((each for each in ended if each.schedule_id is None), key=lambda o: o.at)
    if len(in_code) == 1:
        report = in_code[0].report
    else:
        order = [job.node.name for group in route.groups for job in group]
        report = merge_reports([each.report for each in in_code], order)
    report.follow_ups += [each.report for each in ended if each.schedule_id is not None] + failures
    return report


class Allowance:
    """How much one tick may take on, beyond its own instant."""

    def __init__(self, is_d1: bool, is_limited: bool) -> None:
        self.entries = MOST_IN_A_TICK
        self._queries = D1_QUERIES if is_d1 else math.inf
        self._is_limited = is_limited

    @property
    def is_left(self) -> bool:
        return self.entries > 0 and self._queries > QUERIES_FOR_A_ROUND

    def spend_on_a_pass(self) -> bool:
        """For one more instant of a backlog. What is left waits for the next tick."""
        self._queries -= QUERIES_FOR_A_PASS
        return self._queries >= QUERIES_FOR_A_PASS

    def spend_on_check(self) -> bool:
        if self._queries < D1_QUERIES:
            return False
        self._queries -= QUERIES_FOR_A_CHECK
        return True

    def spend_on(self, dues: Sequence[Due]) -> Iterator[Due]:
        """The first of these, for as long as the allowance lasts. At least one is."""
        self._queries -= QUERIES_FOR_A_ROUND
        for place, due in enumerate(dues[: self.entries]):
            self._queries -= sum(map(self._queries_for, due.nodes))
            if self._queries < 0 and place:
                return
            self.entries -= 1
            yield due

    def _queries_for(self, node: Node) -> int:
        starts_late = bool(node.follows or node.stack.start_delay or self._is_limited)
        return (
            1 + QUERIES_FOR_A_LATE_START * starts_late + QUERIES_FOR_A_LOCK * len(node.stack.locks)
        )
