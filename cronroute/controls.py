"""The part of a handler that reads and steers what its store holds. It loads the fleet on use."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import datetime
from typing import TYPE_CHECKING, Generic

from cronroute.core.context import Env
from cronroute.core.registry import Registry
from cronroute.core.report import Run
from cronroute.errors import ValidationError
from cronroute.runtime.clock import clock

if TYPE_CHECKING:
    from cronroute.stores.protocol import Store
    from cronroute.stores.source import StoreSource


class Controls(Registry, Generic[Env]):
    """A base class of CronHandler. Its methods work from any process, serving or not."""

    _store: StoreSource | None = None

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

        Raises:
            StoreUnavailable: The store can't be reached.
            ValidationError: The handler has no store, or an argument is wrong.
        """
        from cronroute.fleet import history
        from cronroute.fleet.format import TaskRows

        store = self._open_store("history()", env)
        query = history.Query(status, source, since, until, before, limit)
        if task is None:
            return await history.history_of_all(store, list(self.tasks), query)
        if not isinstance(task, str):
            raise ValidationError(f"history() takes a task's name, not {task!r:.60}.")
        return await history.history_of(store, [TaskRows(task)], query)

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
