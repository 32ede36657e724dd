"""How many stored schedules one tick may take."""

from collections.abc import Iterator

from cronroute.core.router import Router
from cronroute.fleet.stored.index import PAGE, Entry
from cronroute.stores.d1 import D1Store
from cronroute.stores.protocol import Store

MOST_IN_A_TICK = 1000

# A Worker on the free plan may make 50 queries, and a run whose outcome can't be written is lost.
# So a tick counts on the worst: that no two runs start or end close enough to share a query.
D1_QUERIES = 40  # the rest are for the tasks that have schedules in code
QUERIES_FOR_A_TASK = 10  # to read and claim its entries, trim their records and announce news
QUERIES_FOR_REMOVALS = 5
QUERIES_FOR_A_LATE_START = 3
QUERIES_FOR_A_LOCK = 6


class Allowance:
    def __init__(self, router: Router, store: Store) -> None:
        self._router = router
        self._queries = D1_QUERIES if isinstance(store, D1Store) else None
        self.entries = MOST_IN_A_TICK if self._queries is None else PAGE

    @property
    def is_left(self) -> bool:
        return self.entries > 0 and (self._queries is None or self._queries > QUERIES_FOR_A_TASK)

    def spend_on(self, entries: list[Entry]) -> Iterator[Entry]:
        """The first of these entries, for as long as the allowance lasts. At least one is."""
        tasks: set[str] = set()
        tasks_with_removals: set[str] = set()
        for entry in entries:
            if self._queries is not None:
                is_first, task = self._queries == D1_QUERIES, entry.rows.task
                self._queries -= QUERIES_FOR_A_TASK * (task not in tasks)
                tasks.add(task)
                if entry.is_removal:
                    self._queries -= QUERIES_FOR_REMOVALS * (task not in tasks_with_removals)
                    tasks_with_removals.add(task)
                else:
                    self._queries -= self._queries_for_a_run(task)
                if self._queries < 0 and not is_first:
                    return
            self.entries -= 1
            yield entry

    def _queries_for_a_run(self, task: str) -> int:
        queries = 0
        for job in self._router.groups_from(task)[0]:
            node = job.node
            waits = bool(job.after or node.stack.start_delay or self._router.graph.is_limited)
            queries += 1 + QUERIES_FOR_A_LATE_START * waits
            queries += QUERIES_FOR_A_LOCK * len(node.stack.locks)
        return queries
