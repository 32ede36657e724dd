"""CronHandler: what users hold."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Mapping
from contextlib import asynccontextmanager
from copy import copy
from datetime import datetime, tzinfo
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Generic, TypeVar, Unpack, overload

from cronroute.core import records
from cronroute.core.context import Env
from cronroute.core.drivers import Drivers
from cronroute.core.pipeline import Pipeline
from cronroute.core.report import Report, Run
from cronroute.core.router import Router
from cronroute.core.slots import Slots
from cronroute.core.task import Function, Listener, Task, TaskOptions, name_of
from cronroute.core.triggers import Event, Tick
from cronroute.core.view import HandlerView
from cronroute.errors import UnroutedTick, ValidationError
from cronroute.middleware.stack import Middleware, check_stack
from cronroute.runtime.arguments import Duration, seconds
from cronroute.runtime.modules import import_tree
from cronroute.runtime.tasks import cancel_and_wait
from cronroute.schedule.zones import resolve_zone
from cronroute.stores.source import StoreSource, check_source, resolve_store

if TYPE_CHECKING:
    from cronroute.schedule import Expression

F = TypeVar("F", bound=Function)


class CronHandler(Generic[Env]):
    """Holds tasks, and runs those that a tick or an event calls for."""

    def __init__(
        self,
        tasks: Mapping[str, Task] | Iterable[tuple[str, Task]] | None = None,
        *,
        middleware: Iterable[Middleware] = (),
        timezone: str | tzinfo = "UTC",
        store: StoreSource | None = None,
        driven_by: Iterable[Expression] | None = None,
        concurrency: int | None = None,
        on_no_match: Callable[[Tick], object] | None = None,
    ) -> None:
        if on_no_match is not None and not callable(on_no_match):
            raise ValidationError("on_no_match is a function that takes the tick.")
        self._on_no_match = on_no_match
        self._timezone = resolve_zone(timezone)
        self._router = Router(check_stack(middleware), self._timezone, Drivers(driven_by))
        slots = None if concurrency is None else Slots(concurrency)
        self._pipeline = Pipeline(self._router, None, slots)
        self.store = store
        if tasks:
            for pair in tasks.items() if isinstance(tasks, Mapping) else tasks:
                if not isinstance(pair, tuple):
                    raise ValidationError('tasks= maps names to tasks: {"name": Task(fn, ...)}.')
                self.add(*pair)
            self.validate()

    @property
    def tasks(self) -> Mapping[str, Task]:
        """A read-only view. Each `schedule` has its zone."""
        return MappingProxyType(self._router.graph.tasks)

    @property
    def view(self) -> HandlerView:
        """A read-only view of the tasks and how they are routed, for writing a host."""
        return HandlerView(self._router, accepts_any_tick=self._on_no_match is not None)

    @property
    def timezone(self) -> tzinfo:
        return self._timezone

    @property
    def store(self) -> StoreSource | None:
        return self._pipeline.store

    @store.setter
    def store(self, store: StoreSource | None) -> None:
        self._pipeline.store = None if store is None else check_source(store)

    def add(self, name: str, task: Task) -> None:
        if not isinstance(task, Task):
            raise ValidationError(f"{name!r:.60} must be a Task(fn, schedule), not {task!r:.60}.")
        self._router.add(name, task, follows=task.schedule is None and not task.listeners)

    def remove(self, name: str) -> None:
        """A run that has begun goes on."""
        self._router.remove(name)

    @overload
    def task(self, schedule: F, /) -> F: ...
    @overload
    def task(
        self,
        schedule: Expression | None = None,
        *,
        name: str | None = None,
        **options: Unpack[TaskOptions],
    ) -> Callable[[F], F]: ...
    def task(
        self, schedule: Any = None, *, name: str | None = None, **options: Unpack[TaskOptions]
    ) -> Any:
        """A decorator that adds the function as a task, and returns it unchanged."""
        if callable(schedule) and not hasattr(schedule, "build"):  # used without brackets
            return self.task(name=name, **options)(schedule)
        return lambda fn: self._decorate(fn, name, Task(fn, schedule, **options), options)

    def on(
        self,
        source: str,
        name: str = "*",
        *,
        when: Callable[[Event], object] | None = None,
        task: str | None = None,
        **options: Unpack[TaskOptions],
    ) -> Callable[[F], F]:
        """A decorator that runs the function for these events. `task` is the task's name."""
        listener = Listener.checked(source, name, when)

        def decorate(fn: F) -> F:
            new = Task(fn, **options)
            new.listeners = (listener,)
            return self._decorate(fn, task, new, options)

        return decorate

    def _decorate(self, fn: F, name: str | None, new: Task, options: TaskOptions) -> F:
        """Stacked decorators make one task, with several triggers and the options of them all."""
        graph = self._router.graph
        names = graph.names_of(fn)
        if name is None:
            name = names[0] if len(names) == 1 and new.listeners else name_of(fn)
        old = graph.nodes.get(name) if name in names else None
        listens_only = [n for n in names if graph.nodes[n].listens_only and n == name_of(fn)]
        if old is None and listens_only and not new.listeners:  # @task(name=...) above @on(...)
            old = graph.nodes[listens_only[0]]
            self.remove(old.name)
        if old is None or not (new.listeners or old.listens_only):
            self.add(name, new)
            return fn
        task = copy(old.task)
        for option in options.keys() - {"timezone"}:
            setattr(task, option, getattr(new, option))
        task.after = (*old.task.after, *new.after)
        task.middleware = (*new.middleware, *old.task.middleware)
        task.listeners += new.listeners
        task.schedule = new.schedule or task.schedule
        follows = old.follows or (not new.listeners and new.schedule is None)
        self._router.add(name, task, follows=follows, replace=old.name == name)
        return fn

    def discover(self, package: str) -> None:
        """Import a package and every module under it, so that their decorators run."""
        import_tree(package)

    def validate(self) -> None:
        """Raise ValidationError if the tasks can't all run. The first tick calls it."""
        self._router.validate()

    def triggers(self, dialect: str, limit: int | None = None) -> list[str]:
        """UTC expressions, in a platform's spelling, whose ticks cover every task."""
        from cronroute.schedule.compare import propose_triggers

        return propose_triggers(list(self._router.graph.buckets), dialect, limit)

    async def __call__(self, tick: Tick | Event, env: Env | None = None) -> Report:
        """Run what the tick or event calls for. If any of it fails, raise TickFailed at the end."""
        if isinstance(tick, Event):
            return (await self._pipeline.event(tick, env)).raise_for_failures()
        if not isinstance(tick, Tick):
            raise ValidationError(
                f"A handler takes a Tick(cron=...) or an Event, not a {type(tick).__name__}."
            )
        try:
            route = self._router.route(tick)
        except UnroutedTick:
            if self._on_no_match is None:
                raise
        else:
            return (await self._pipeline.tick(tick, route, env)).raise_for_failures()
        if inspect.isawaitable(pending := self._on_no_match(tick)):
            await pending
        return Report()

    def run_sync(self, tick: Tick | Event, env: Env | None = None) -> Report:
        """The same as calling the handler, for code that has no event loop."""
        if asyncio._get_running_loop():
            raise ValidationError("An event loop is running here: use `await handler(tick)`.")
        return asyncio.run(self(tick, env))

    async def fire(self, name: str, payload: Any = None, *, env: Env | None = None) -> Report:
        """Run one task now, with its scheduleless dependents."""
        return (await self._pipeline.fire(name, payload, env)).raise_for_failures()

    async def serve(self, env: Env | None = None, *, grace: Duration = 30) -> None:
        """Keep the clock and run the tasks until cancelled; then give running ones `grace`."""
        await self._serving(env, grace)

    @asynccontextmanager
    async def serving(self, env: Env | None = None, *, grace: Duration = 30) -> AsyncIterator[None]:
        """`serve()` in the background, for as long as the block lasts."""
        server = asyncio.create_task(self._serving(env, grace))
        try:
            await asyncio.sleep(0)  # it has begun to keep time before the block does anything
            yield
        finally:
            try:
                await cancel_and_wait([server])
            finally:
                server.cancel()  # if the wait was itself cancelled, the grace ends too

    def _serving(self, env: Env | None, grace: Duration) -> Coroutine[Any, Any, None]:
        from cronroute.hosts.runner import Runner

        self.validate()
        return Runner(self._pipeline, self._store_for("serve()"), env).run(seconds(grace, "grace"))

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
        """Recorded runs, newest first: `since <= scheduled_at < until`, older than `before`.

        `before` is a run's `cursor`.
        """
        store = resolve_store(self._store_for("history()"), env)
        names = list(self._router.graph.nodes)
        return await records.history(
            store, names, task, status, source, since, until, before, limit
        )

    async def latest_runs(
        self, tasks: Iterable[str], limit: int = 1, *, env: Env | None = None
    ) -> dict[str, list[Run]]:
        """Up to `limit` recorded runs of each of these tasks, newest first."""
        store = resolve_store(self._store_for("latest_runs()"), env)
        return await records.latest_of_each(store, list(tasks), limit)

    def _store_for(self, feature: str) -> StoreSource:
        if self.store is None:
            raise ValidationError(
                f"{feature} needs a store, so that several processes never repeat a task. For one"
                ' machine: CronHandler(store=SQLiteStore("cronroute.db")), from cronroute.stores.'
            )
        return self.store

    def __repr__(self) -> str:
        return f"<CronHandler with {len(self.tasks)} tasks>"
