"""The one scheduler. Tasks in code and stored schedules, served or ticked, all take this pass."""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Coroutine, Iterable, Sequence
from functools import partial
from itertools import islice
from typing import Any
from weakref import WeakSet

from cronroute.core.execute import Execution
from cronroute.core.occurrence import Occurrence, Outcome
from cronroute.core.plan import groups_of
from cronroute.core.triggers import Tick
from cronroute.errors import StoreUnavailable
from cronroute.fleet.due import Agenda, Due, OneAtATime
from cronroute.fleet.instants import Answer, Attempt
from cronroute.fleet.ledger import Ledger
from cronroute.fleet.page import Page, PlaceQueue, Turn
from cronroute.fleet.recovery import LossWatch
from cronroute.fleet.replica import Replica
from cronroute.runtime.clock import clock
from cronroute.runtime.failures import log
from cronroute.runtime.tasks import cancel_and_wait
from cronroute.stores.source import StoreSource

PAGE = 1000  # series that are planned and claimed together
BLOCKED_POLL = 0.25  # seconds between a tick's tries for its own instant
LOOK_AGAIN = 1  # seconds until the next look at a task in code that is blocked


class Scheduler:
    """Runs passes for one tick, or for one serve(). `finish` or `cancel` it at the end."""

    def __init__(
        self, replica: Replica, agenda: Agenda, store: StoreSource, env: Any, tick: Tick | None
    ) -> None:
        """Without a `tick`, it is serving."""
        self.agenda, self.store, self.env, self.tick = agenda, store, env, tick
        self._replica, self._places = replica, replica.places.for_caller()
        self.until = math.inf  # only earlier instants are served
        self.loss_watch: LossWatch | None = None
        self.on_report: Callable[[Occurrence], object] = lambda occurrence: None
        self.on_outage: Callable[[], object] = lambda: None
        self.on_busy_elsewhere: Callable[[], object] = lambda: None
        self.on_index_change: Callable[[str], object] = lambda task: None
        self.on_more_stored: Callable[[], object] = lambda: None
        self.may_pass_again: Callable[[], bool] = lambda: True
        self._trace_ids: dict[int, str] = {}
        self._line = OneAtATime()
        self._passes: dict[asyncio.Task[None], None] = {}
        self._executions: dict[asyncio.Task[None], tuple[Ledger, str]] = {}
        self._stop_by: float | None = None
        self.ledgers: WeakSet[Ledger] = WeakSet()  # a thread that outlives its run keeps one alive

    def now(self) -> int:
        if self.tick:
            return math.floor(self.tick.at.timestamp())
        now = math.floor(clock().time() + clock().lead)
        return now if now < self.until else math.ceil(self.until) - 1

    def start(self, dues: Iterable[Due], trace_ids: dict[int, str] | None = None) -> None:
        """Start passes for these. Those that may have to wait for a place hold up no others."""
        queues: dict[float, list[Due]] = {}
        for due in dues if self.tick else self._line.admit(dues):
            limits = [n.place_limit for n in due.nodes if n.needs_place and not n.follows]
            queues.setdefault(limits[0] if limits else 0, []).append(due)
        trace_ids = self._trace_ids if self.tick else trace_ids or {}
        for queue in queues.values():
            self.spawn(self.run_pass(queue, trace_ids))

    async def run_pass(self, dues: Sequence[Due], trace_ids: dict[int, str]) -> None:
        """Claim and start what is due, a page at a time, as fast as there is room for it."""
        queue, places, size = deque(dues), PlaceQueue(self._places), PAGE
        try:
            while queue:
                ledger, now = self._replica.ledger(self.env, self), self.now()
                page = Page(self.agenda, ledger, places, trace_ids, self.tick, now, self.loss_watch)
                turns = [Turn(page, due) for due in islice(queue, size)]
                try:
                    await page.commit(self.store, turns)  # they share one read and one write
                except StoreUnavailable as error:
                    self._start_runs(ledger, self._failures(page, queue, error))
                    return
                except BaseException:
                    await ledger.close()
                    raise
                self._start_runs(ledger, [each for turn in turns for each in turn.result.answers])
                # What has no place stays unclaimed, for this replica or another to take later.
                for _ in turns:
                    queue.popleft()
                queue.extendleft(t.due_again for t in reversed(turns) if t.result.lacks_room)
                done = [turn for turn in turns if not turn.result.lacks_room]
                self.start(self._line.release(turn.due for turn in done))
                self._follow_up(done, trace_ids)
                if queue and places.is_short:
                    # As many as last time will need no place, since other replicas have them.
                    unneeded = sum(not turn.result.claim for turn in done)
                    size = min(await places.wait_for_room() + unneeded, PAGE)
        finally:
            self.start(self._line.release(queue))

    def _start_runs(self, ledger: Ledger, answers: list[Answer]) -> None:
        """One execution for the page."""
        execution = self._replica.new_execution()
        self.ledgers.add(ledger)
        execution.ledger = ledger
        for occurrence, group, outcomes, claim in answers:
            occurrence.settled.update(outcomes)
            tickets, place = (claim.tickets, claim.place) if claim else (None, None)
            execution.add(occurrence, group, tickets, place)
        occurrences = list(dict.fromkeys(answer.occurrence for answer in answers))
        if self._stop_by is not None:
            ledger.withdraw(self._stop_by)
        stored_task = occurrences[-1].schedule_task if occurrences else ""
        self.see_through(ledger, self._execute(execution, occurrences), stored_task)

    def see_through(self, ledger: Ledger, work: Coroutine[Any, Any, None], task: str = "") -> None:
        """Start work that ends by closing the ledger. It has this `task`'s stored schedules."""
        self._executions[running := asyncio.create_task(work)] = ledger, task
        running.add_done_callback(partial(self._forget, self._executions))

    async def _execute(self, execution: Execution, occurrences: list[Occurrence]) -> None:
        try:
            latest, time = max((each.at for each in occurrences), default=0), clock()
            while not self.tick and 0 < (left := latest - time.time()) <= time.lead:
                if pause := time.timer_for(left):  # it was claimed just ahead of its instant
                    await asyncio.sleep(pause)
        except asyncio.CancelledError:
            asyncio.current_task().cancel()  # type: ignore[union-attr]
        try:
            await execution.run()
        finally:
            for occurrence in occurrences:
                self.on_report(occurrence)

    def _follow_up(self, turns: list[Turn], trace_ids: dict[int, str]) -> None:
        """Arrange the next pass for each family that is still due, or is blocked."""
        for task in {t.due.schedule.task for t in turns if t.has_written and t.due.schedule}:
            self.on_index_change(task)
        for turn in turns:
            due, result = turn.due, turn.result
            if result.is_busy_elsewhere:
                self.on_busy_elsewhere()
            has_more = result.has_more_now or result.has_more_afterwards
            if due.schedule and (self.tick or not has_more):
                has_queue = result.written and any(node.stack.locks for node in due.nodes)
                if has_more or has_queue:
                    self.spawn(self._after(result, self.on_more_stored))
            elif (has_more or len(due.asked) > len(result.answers)) and self.may_pass_again():
                again = turn.due_again._replace(entry=None, is_removal=False)
                self.spawn(self._pass_again(again, result, trace_ids))
            elif has_more or result.block or result.retry_at < math.inf:
                at = clock().time() + LOOK_AGAIN if has_more or result.block else math.inf
                self.agenda.look_at(due.nodes[0].name, min(at, result.retry_at))

    async def _pass_again(self, due: Due, result: Attempt, trace_ids: dict[int, str]) -> None:
        if not result.has_more_now:
            await self._after(result, lambda: None)
            due = due._replace(has_waited=True)
        if not result.written:
            await asyncio.sleep(BLOCKED_POLL)
        if not self.tick:
            due = due._replace(found_at=self.now(), at=due.at if result.has_more_now else None)
        self.start([due], trace_ids)

    async def _after(self, result: Attempt, callback: Callable[[], object]) -> None:
        """Wait until the claimed runs have ended, and their keys are free."""
        if claim := result.claim:
            if claim.tickets:
                claim.on_end = (ended := asyncio.Event()).set
                await ended.wait()
            await claim.session.wait_until_written()
        callback()

    def _failures(self, page: Page, dues: Sequence[Due], error: StoreUnavailable) -> list[Answer]:
        """The runs that an outage keeps from starting. One stands for all a task's stored ones."""
        answers: list[Answer] = []
        failure, stored_tasks = Outcome.failure(error)._replace(is_echo=True), set()
        for due in dues:
            if due.schedule is None:
                self.agenda.look_at(due.nodes[0].name)
            if due.at is None or (due.schedule and due.schedule.task in stored_tasks):
                continue
            occurrence = page.occurrence_at(due.at)[0]
            if due.schedule:
                stored_tasks.add(due.schedule.task)
                occurrence = Occurrence.of_instant(page.trigger, due.at, self.env, due.schedule.id)
            nodes = {n.name: n for n in due.nodes if not due.schedule and n.is_due(due.at)}
            for group in due.asked or groups_of(nodes or {due.nodes[0].name: due.nodes[0]}):
                outcomes = {job.node.name: failure for job in group}
                answers.append(Answer(occurrence, group, outcomes))
        self.on_outage()
        return answers

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Start work that claims, and so ends at once at a shutdown."""
        self._passes[task := asyncio.create_task(work)] = None
        task.add_done_callback(partial(self._forget, self._passes))
        if self._stop_by is not None:
            task.cancel()
        return task

    def running(self, task: str) -> int:
        """How many runs this task's stored schedules have here."""
        return sum(
            len(each.open_tickets) for each, name in self._executions.values() if name == task
        )

    def _forget(self, tasks: dict[asyncio.Task[None], Any], task: asyncio.Task[None]) -> None:
        del tasks[task]
        if not task.cancelled() and (error := task.exception()):
            log.error("a pass of the scheduler broke off", exc_info=error)

    def withdraw(self, grace: float) -> None:
        """Claim nothing more, and hand over what is waiting."""
        self._stop_by = clock().time() + grace
        for task in self._passes:
            task.cancel()
        for ledger, _ in self._executions.values():
            ledger.withdraw(self._stop_by)

    async def finish(self) -> None:
        """Wait until no pass and no run is left."""
        while work := [*self._passes, *self._executions]:
            await asyncio.wait(work)

    async def cancel(self) -> None:
        self._stop_by = self._stop_by or clock().time()
        try:
            await cancel_and_wait(self._passes)
            await asyncio.sleep(0)  # an execution that has just been made must get to clean up
        finally:
            await cancel_and_wait(self._executions)
