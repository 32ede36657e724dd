"""What is due: from the agenda in memory for tasks in code, or from the store's index."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from heapq import heappop, heappush
from typing import NamedTuple

from cronroute.core.node import Bucket, Node
from cronroute.core.plan import Group
from cronroute.core.router import Router
from cronroute.fleet.cursor import ON_TIME
from cronroute.fleet.format import (
    REMOVE,
    ScheduleRows,
    State,
    TaskRows,
    instant_name,
    read_entry_key,
    starting_with,
    whole_folder,
)
from cronroute.fleet.timing import declared
from cronroute.fleet.transactions import Transactions
from cronroute.runtime.clock import clock
from cronroute.stores.protocol import Scan

MOST_REMOVED = 10_000


class Due(NamedTuple):
    """A family of series that may have something to run."""

    nodes: Sequence[Node]  # each after its dependencies
    found_at: int  # time spent without room after this makes no instant late
    at: int | None = None  # the time for which it has come due, unless it only needs a look
    asked: Sequence[Group] = ()  # a tick's own groups, which get an outcome whatever happens
    schedule: ScheduleRows | None = None
    entry: str | None = None  # its key in the index
    is_removal: bool = False  # the entry says that it ended a week ago
    has_waited: bool = False  # for an earlier run, so a tick's own instant is now part of a backlog


class Agenda:
    """When each task in code next needs a pass. Any thread may change the tasks meanwhile."""

    def __init__(self, router: Router) -> None:
        self.on_change: Callable[[], object] = lambda: None  # called from any thread
        self.added_at: dict[str, int] = {}
        """When this process first had each task as it now is."""
        self.back_at: dict[str, int] = {}
        """When each task that had been removed was added again. It has missed nothing before."""
        self.unreadable: set[str] = set()
        """The tasks with a stored schedule that this replica can't read."""
        self._notices: dict[str, str] = {}
        self.router = router
        self._heap: list[tuple[int, str]] = []  # each schedule's next instant
        self._listed: set[str] = set()
        self._looks: dict[str, float] = {}
        self._removed_at: dict[str, int] = {}
        self._last_time = -math.inf
        with router.lock:
            router.graph.watchers.append(self._note_change)
            self._changed = dict.fromkeys(router.graph.nodes, math.floor(clock().time()))

    def close(self) -> None:
        with self.router.lock:
            self.router.graph.watchers.remove(self._note_change)

    def _note_change(self, name: str) -> None:
        now = math.floor(clock().time())
        if name in self.router.graph.nodes:
            self._changed[name] = now
            if now - self._removed_at.pop(name, now) > ON_TIME:
                self.back_at[name] = now
        else:
            self._removed_at[name] = now
            for known in (self._changed, self.added_at, self.back_at):
                known.pop(name, None)
            if len(self._removed_at) > MOST_REMOVED:
                del self._removed_at[next(iter(self._removed_at))]
        self.on_change()

    def look_at(self, name: str, at: float = -math.inf) -> None:
        """Have a pass look at the task at this time, though it has no instant then."""
        self._looks[name] = min(at, self._looks.get(name, math.inf))
        self.on_change()

    def heed(self, notices: dict[str, str]) -> None:
        """Look at each task whose row in `recheck/` is new."""
        for name, _ in notices.items() - self._notices.items():
            self.look_at(name)
        self._notices = notices

    def look_at_all(self) -> None:
        with self.router.lock:
            nodes = self.router.graph.nodes.values()
            self._looks.update((node.name, -math.inf) for node in nodes if node.schedules)
        self.on_change()

    @property
    def next_instant(self) -> float:
        return self._heap[0][0] if self._heap else math.inf

    @property
    def next_look(self) -> float:
        return min(self._looks.values(), default=math.inf)

    def take_due(self, now: int) -> list[Due]:
        """The families that have had an instant since the last call, or are new."""
        with self.router.lock:
            graph, found = self.router.graph, dict[str, int | None]()
            buckets = graph.buckets
            is_cluttered = len(self._heap) > 2 * len(buckets) + 64
            if now < self._last_time - 1:  # the clock has stepped back
                self._heap, self._listed = [], set()
                self._changed = dict.fromkeys(graph.nodes, now)
            elif is_cluttered:
                self._heap = sorted(each for each in self._heap if each[1] in buckets)
                self._listed = {key for _, key in self._heap}
            self._last_time, changed, self._changed = now, self._changed, {}
            self.added_at.update(changed)
            for name in changed:
                if graph.nodes[name].schedules:
                    found[name] = None
                if bucket := graph.nodes[name].bucket:
                    self._list(bucket, now)
            while self.next_instant <= now:
                instant, key = heappop(self._heap)
                self._listed.remove(key)
                if bucket := buckets.get(key):
                    found.update(dict.fromkeys(bucket.nodes, instant))
                    self._list(bucket, now)
            return self._families(found.items(), now)

    def take_looks(self, now: int) -> list[Due]:
        names = [name for name, at in self._looks.items() if at <= max(now, clock().time())]
        for name in names:
            del self._looks[name]
        with self.router.lock:
            return self._families(((name, None) for name in names), now)

    def _list(self, bucket: Bucket, after: int) -> None:
        if bucket.key not in self._listed and (instant := bucket.schedule.next_timestamp(after)):
            self._listed.add(bucket.key)
            heappush(self._heap, (instant, bucket.key))

    def _families(self, tasks: Iterable[tuple[str, int | None]], now: int) -> list[Due]:
        nodes, dues = self.router.graph.nodes, dict[str, Due]()
        for name, instant in tasks:
            if node := nodes.get(name):
                family = self.router.family(node)
                if instant is not None or family[0].name not in dues:
                    dues[family[0].name] = Due(family, now, instant)
        return list(dues.values())


class OneAtATime:
    """Keeps each family in code to one Due in a pass, and merges those that come meanwhile.

    A replica that is behind would otherwise queue one for each instant, and never catch up.
    """

    def __init__(self) -> None:
        self._later: dict[str, Due | None] = {}  # has a key for each family that is in a pass

    def admit(self, dues: Iterable[Due]) -> Iterator[Due]:
        for due in dues:
            if due.schedule:  # it has one entry in the index
                yield due
            elif (family := due.nodes[0].name) not in self._later:
                self._later[family] = None
                yield due
            elif earlier := self._later[family]:
                at = due.at or earlier.at
                self._later[family] = due._replace(found_at=earlier.found_at, at=at)
            else:
                self._later[family] = due

    def release(self, dues: Iterable[Due]) -> list[Due]:
        """These have had their turns. Returns what has come due for their families since."""
        later = (self._later.pop(due.nodes[0].name, None) for due in dues if not due.schedule)
        return list(filter(None, later))


def without_repeats(dues: Iterable[Due]) -> list[Due]:
    """Only the first for each series: one page must not claim a series twice."""
    kept, seen = [], set[object]()
    for due in dues:
        names = [due.schedule.escaped] if due.schedule else [(node.name,) for node in due.nodes]
        if seen.isdisjoint(names):
            seen.update(names)
            kept.append(due)
    return kept


class Front(NamedTuple):
    """The front of one task's index."""

    dues: list[Due]
    last_key: str | None  # if more entries may be due after it
    next_at: float


async def read_fronts(
    view: Transactions,
    chains: Sequence[Sequence[Node]],
    now: int,
    limit: int,
    paused: set[str],
    after: str = "",
) -> list[Front]:
    """The due entries of each chain's first task, oldest first, in one call to the store.

    `paused` is kept up to date with the tasks that are. Their schedules then cost nothing.
    """
    scans: list[Scan] = []
    for chain in chains:
        rows, then = TaskRows(chain[0].name), instant_name(now + 1)
        is_wanted, low = rows.name not in paused, after + "!" if after else rows.index
        has_queue = is_wanted and not after and any(declared(node).named_keys for node in chain)
        scans += starting_with(rows.state, 1), whole_folder(rows.queue, int(has_queue))
        scans.append(Scan(low, rows.index + then, limit if is_wanted else 0, False))
        scans.append(whole_folder(rows.index, 1, start=then))
    pages, fronts = await view.scan(scans), []
    for place, chain in enumerate(chains):
        task, (state, queue, due, upcoming) = chain[0].name, pages[4 * place : 4 * place + 4]
        is_paused = bool(state and State.read(state[0][1]).paused)
        if is_paused or task in paused:
            (paused.add if is_paused else paused.remove)(task)
            fronts.append(Front([], None, math.inf if is_paused else now))
            continue
        dues = []
        for key, action in queue + due:
            at, id = read_entry_key(key)
            due_at = None if queue and key == queue[0][0] else at
            dues.append(Due(chain, now, due_at, (), ScheduleRows(task, id), key, action == REMOVE))
        next_at = read_entry_key(upcoming[0][0])[0] if upcoming else math.inf
        fronts.append(Front(dues, due[-1][0] if len(due) == limit else None, next_at))
    return fronts
