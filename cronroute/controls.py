"""The part of a handler that reads and steers what its store holds. It loads the fleet on use."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Generic

from cronroute.core.context import Env
from cronroute.core.registry import Registry
from cronroute.core.report import Report, Run
from cronroute.errors import ValidationError
from cronroute.runtime.arguments import Duration, seconds
from cronroute.runtime.clock import clock

if TYPE_CHECKING:
    from cronroute.core.ledger import Ledger
    from cronroute.core.occurrence import Occurrence
    from cronroute.core.plan import Group
    from cronroute.fleet.health import Health
    from cronroute.fleet.reruns import Reruns
    from cronroute.fleet.stored.api import Schedules
    from cronroute.stores.protocol import Store
    from cronroute.stores.source import StoreSource


class Controls(Registry, Generic[Env], ABC):
    """A base class of CronHandler. Its methods work from any process, serving or not."""

    _store: StoreSource | None = None

    @abstractmethod
    async def _run(
        self, occurrence: Occurrence, groups: Sequence[Group], ledger: Ledger | None
    ) -> Report: ...

    @property
    def store(self) -> StoreSource | None:
        """The handler's store, or the function that gives it. It can be set later."""
        return self._store

    @store.setter
    def store(self, store: StoreSource | None) -> None:
        if store is not None:
            from cronroute.stores.source import check_source

            check_source(store)
        self._store = store

    def _store_for(self, feature: str) -> StoreSource:
        store: StoreSource | None = clock().stand_in or self._store
        if store is None:
            raise ValidationError(
                f"{feature} needs a store, so that several processes never repeat a task. For one"
                ' machine: CronHandler(store=SQLiteStore("cronroute.db")), from cronroute.stores.'
            )
        return store

    @cached_property
    def schedules(self) -> Schedules:
        """The schedules that live in the store, and not in code: `put`, `get`, `list`, `delete`."""
        from cronroute.fleet.stored.api import Schedules

        return Schedules(self._router, self._open_store)

    def _open_store(self, feature: str, env: Env | None) -> Store:
        from cronroute.stores.source import resolve_store

        return resolve_store(self._store_for(feature), env)

    async def history(
        self,
        task: str | None = None,
        *,
        status: str | None = None,
        limit: int = 100,
        env: Env | None = None,
        source: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        before: str | None = None,
        schedule_id: str | None = None,
    ) -> list[Run]:
        """The recorded runs of every replica, newest first.

        Args:
            task: Only this task's. The default is all in the store, even those since removed.
            status: Only those with this Status.
            limit: The most to return.
            env: For a store that is a function of `env`.
            source: Only those from "cron", "manual", "rerun" or an event's source.
            since: Only those scheduled at or after this time. A naive one is UTC.
            until: Only those scheduled before this time.
            before: For the next page, the `cursor` of the last run on this one.
            schedule_id: The task's runs for this stored schedule, which are listed nowhere else.

        Raises:
            StoreUnavailable: The store can't be reached.
            ValidationError: The handler has no store, or an argument is wrong.
        """
        from cronroute.fleet import history
        from cronroute.fleet.stored.nodes import rows_of

        store = self._open_store("history()", env)
        query = history.Query(status, source, since, until, before, limit)
        if task is None and schedule_id is None:
            return await history.history_of_all(store, self._graph.nodes, query)
        if not isinstance(task, str):
            raise ValidationError(f"history() takes a task's name, not {task!r:.60}.")
        return await history.history_of(store, [rows_of(self._router, task, schedule_id)], query)

    async def latest_runs(
        self, tasks: Iterable[str], limit: int = 1, *, env: Env | None = None
    ) -> dict[str, list[Run]]:
        """Up to `limit` recorded runs of each of these tasks, newest first, by task.

        Raises:
            StoreUnavailable: The store can't be reached.
            ValidationError: The handler has no store.
        """
        from cronroute.fleet.format import TaskRows
        from cronroute.fleet.history import latest_of_each

        rows = list(map(TaskRows, tasks))
        found = await latest_of_each(self._open_store("latest_runs()", env), rows, limit)
        return {each.name: runs for each, runs in zip(rows, found, strict=True)}

    async def health(
        self,
        *,
        grace: Duration = "2m",
        tasks: Iterable[str] | None = None,
        env: Env | None = None,
    ) -> Health:
        """Which tasks are overdue or failing. It reads the store, so it notices a dead fleet too.

        A task is overdue when its latest instant that is older than `grace` has no record. It is
        failing when its latest run that ended, and wasn't skipped, is failed, lost, missed or
        cancelled. A paused task is neither.

        Args:
            grace: How late an instant may be.
            tasks: The names to look at. The default is all of the handler's.
            env: For a store that is a function of `env`.

        Raises:
            StoreUnavailable: The store can't be reached.
            ValidationError: The handler has no store, or no such task.
        """
        from cronroute.fleet.health import read_health

        self._router.prepare()
        nodes = [self._graph.named(name) for name in (list(self.tasks) if tasks is None else tasks)]
        return await read_health(self._open_store("health()", env), nodes, seconds(grace, "grace"))

    async def pause(
        self,
        name: str,
        reason: str | None = None,
        *,
        schedule_id: str | None = None,
        env: Env | None = None,
    ) -> None:
        """Have every replica skip a task and its dependents, from its next instant until `resume`.

        A run in progress finishes. An event for the task is deferred. `fire`, `rerun` and
        `backfill` still work.

        Args:
            name: The task. Its stored schedules pause with it.
            reason: Up to 500 characters, for whoever wonders why.
            schedule_id: Pause only this stored schedule.
            env: For a store that is a function of `env`.

        Raises:
            StoreUnavailable: The store can't be reached.
            ValidationError: The handler has no store, or there is no such task or schedule.
        """
        from cronroute.fleet.pauses import pause

        await pause(self._open_store("pause()", env), self._router, name, schedule_id, reason)

    async def resume(
        self, name: str, *, schedule_id: str | None = None, env: Env | None = None
    ) -> None:
        """End a pause. The task runs at its next instant, and catches up on nothing.

        It takes the same arguments, and raises the same errors, as `pause`.
        """
        from cronroute.fleet.pauses import resume

        await resume(self._open_store("resume()", env), self._router, name, schedule_id)

    async def rerun(
        self,
        name: str,
        at: datetime,
        *,
        upstream: bool = False,
        schedule_id: str | None = None,
        env: Env | None = None,
    ) -> Report:
        """Run one past instant of a task again, here, with the dependents that have no schedule.

        It has the same `ctx.scheduled_at` and `ctx.idempotency_key`. History keeps both runs.

        Args:
            name: The task.
            at: One of its instants. A naive one is UTC.
            upstream: Whether to run its dependencies first. If not, `ctx.results` has only the
                results that they kept with `keep_result=True`.
            schedule_id: The stored schedule that the instant belongs to.
            env: What the task reads as `ctx.env`.

        Raises:
            LockHeld: The task is running.
            StoreUnavailable: The store can't be reached.
            TickFailed: A task failed. It has the report.
            ValidationError: There is no store or no such task, or `at` is not a past instant.
        """
        reruns = await self._reruns("rerun()", name, upstream, schedule_id, env)
        return (await reruns.rerun(at)).raise_for_failures()

    async def backfill(
        self,
        name: str,
        start: datetime,
        end: datetime,
        *,
        upstream: bool = False,
        on_progress: Callable[[Run, int, int], object] | None = None,
        env: Env | None = None,
    ) -> list[Run]:
        """Rerun each instant with `start <= t < end` that has no success, oldest first.

        A failure doesn't stop it, and calling it again continues it. A live instant goes first.

        Args:
            name: The task. Its dependents that have no schedule run with it.
            start: A naive datetime is UTC.
            end: Now at the latest.
            upstream: Whether to run its dependencies first, for each instant.
            on_progress: Is called after each instant with the task's run, how many instants are
                done, and how many there are.
            env: What the task reads as `ctx.env`.

        Returns:
            Every run, failed or not, oldest first.

        Raises:
            LockHeld: Another backfill of this task is going on.
            StoreUnavailable: The store can't be reached.
            ValidationError: There is no store or no such task, or the range reaches the future,
                goes further back than the store remembers, or has over `keep` instants.
        """
        reruns = await self._reruns("backfill()", name, upstream, None, env)
        return await reruns.backfill(start, end, on_progress)

    async def plan_backfill(
        self, name: str, start: datetime, end: datetime, *, env: Env | None = None
    ) -> list[datetime]:
        """The instants that `backfill` would run, in UTC. It checks the same, and runs nothing."""
        reruns = await self._reruns("backfill()", name, False, None, env)
        return await reruns.plan(start, end)

    async def _reruns(
        self, feature: str, name: str, upstream: bool, schedule_id: str | None, env: Env | None
    ) -> Reruns:
        from cronroute.fleet.reruns import Reruns
        from cronroute.fleet.stored.nodes import find_target

        store = self._open_store(feature, env)
        target = await find_target(store, self._router, name, schedule_id)
        return Reruns(store, self._router, self._run, target, upstream, env)

    async def forget(self, name: str, *, env: Env | None = None) -> None:
        """Delete all that the store holds of a task that this handler no longer has.

        Raises:
            LockHeld: It is running somewhere.
            StoreUnavailable: The store can't be reached.
            ValidationError: The handler has this task, or the store has nothing of it.
        """
        from cronroute.fleet.forget import forget

        await forget(self._open_store("forget()", env), self._router, name)
