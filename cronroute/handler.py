"""CronHandler: what users call. Each method only says what it does, and passes the work on.

A `Graph` holds the tasks, a `Dispatcher` runs them, and the fleet's `Controls` read and steer.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager
from datetime import datetime, tzinfo
from functools import cached_property
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Generic, TypeVar, Unpack, overload

from cronroute.core.context import Env, Middleware
from cronroute.core.decorators import add_decorated
from cronroute.core.graph import Graph
from cronroute.core.report import Report, Run
from cronroute.core.router import Router
from cronroute.core.stack import check_stack
from cronroute.core.task import Dependency, Function, Listener, Task, TaskOptions
from cronroute.core.triggers import Event, Tick
from cronroute.dispatch import Dispatcher
from cronroute.errors import ValidationError
from cronroute.runtime.arguments import Duration
from cronroute.runtime.blocking import run_on_new_loop
from cronroute.runtime.modules import import_tree
from cronroute.runtime.tasks import cancel_and_wait
from cronroute.schedule import Expression
from cronroute.schedule.zones import resolve_zone
from cronroute.view import HandlerView

if TYPE_CHECKING:
    from cronroute.fleet.health import Health
    from cronroute.fleet.schedules import Id, Schedules
    from cronroute.fleet.server_thread import ServerThread
    from cronroute.stores.source import StoreSource
    from cronroute.sync import SyncHandler

F = TypeVar("F", bound=Function)

DEFAULT_GRACE = 25  # seconds. Kubernetes and gunicorn kill a process 30 s after asking it to stop.


class CronHandler(Generic[Env]):
    """Holds tasks, and runs those that a tick or an event calls for.

    Tasks can be changed from any thread, also while serving. The methods that read or steer work
    from any process. With no `env`, they use the one that this process serves with, if it does.

    Args:
        tasks: Tasks by name. More can come from `add` and the decorators `task` and `on`.
        middleware: Wraps every task. The first listed is outermost.
        timezone: The zone of the schedules that don't name their own.
        store: Where replicas agree on who runs what, or a function from `env` to such a store.
            With one, each instant runs once across them all, and goes into the history.
        driven_by: The few platform schedules whose ticks run every task: see `triggers`.
        concurrency: The most tasks that run at once. Without it, async tasks have no limit, and
            sync ones share 32 threads.
        on_no_match: Is called with a tick whose `cron` belongs to no task, in place of raising
            UnroutedTick.

    Raises:
        ValidationError: An argument is wrong, or `tasks` can't all run.

    Example:
        >>> handler = CronHandler()
        >>> @handler.task("0 * * * *")
        ... def fetch():
        ...     return 7
        >>> @handler.task(after=[fetch])
        ... def publish(ctx):
        ...     return ctx.results["fetch"] + 1
        >>> handler.run_sync(Tick(cron="0 * * * *"))["publish"].result
        8
    """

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
        self._graph = Graph(
            check_stack(middleware), resolve_zone(timezone), concurrency is not None
        )
        self._dispatcher = Dispatcher(Router(self._graph, driven_by), concurrency, on_no_match)
        self.store = store
        if tasks:
            for pair in tasks.items() if isinstance(tasks, Mapping) else tasks:
                if not isinstance(pair, tuple):
                    raise ValidationError('tasks= maps names to tasks: {"name": Task(fn, ...)}.')
                self.add(*pair)
            self.validate()

    def __repr__(self) -> str:
        return f"<CronHandler with {len(self.tasks)} tasks>"

    @property
    def tasks(self) -> Mapping[str, Task]:
        """The tasks by name, read-only. Each `schedule` has its zone."""
        return MappingProxyType(self._graph.tasks)

    @property
    def timezone(self) -> tzinfo:
        """The zone of the schedules that don't name their own."""
        return self._graph.zone

    @property
    def store(self) -> StoreSource | None:
        """The handler's store, or the function that gives it. It can be set later."""
        return self._dispatcher.store

    @store.setter
    def store(self, store: StoreSource | None) -> None:
        if store is not None:
            from cronroute.stores.source import check_source

            check_source(store)
        self._dispatcher.store = store

    @property
    def view(self) -> HandlerView:
        """A read-only view of the tasks and how they are routed, for writing a host."""
        return HandlerView(self._dispatcher)

    @cached_property
    def sync(self) -> SyncHandler[Env]:
        """The methods that steer or read, as blocking calls: `handler.sync.pause("report")`."""
        from cronroute.sync import SyncHandler

        return SyncHandler(self)

    @property
    def schedules(self) -> Schedules:
        """The schedules that live in the store, and not in code: `put`, `get`, `list`, `delete`."""
        return self._dispatcher.controls.schedules

    # Its tasks.

    def add(self, name: str, task: Task) -> None:
        """Register a task.

        Args:
            name: Up to 1,000 characters. A store keeps the task's history under it.
            task: The function, with its schedule and options.

        Raises:
            ValidationError: The name is taken, or the task can't run with the others. Before the
                first tick or `validate()`, tasks may come in any order and those checks wait.
        """
        self._graph.add(name, task)

    def replace(self, name: str, task: Task) -> None:
        """Swap the task with this `name` for `task` at once, so that no instant falls between.

        Runs in progress finish as they were. Tasks that ran after the old one run after the new.

        Raises:
            ValidationError: There is no such task, or the new one can't run with the others.
                Nothing is changed.
        """
        self._graph.validate()  # `after` may name the old function
        self._graph.replace(name, task)

    def remove(self, name: str) -> None:
        """Unregister the task with this `name`. Runs in progress finish, and its history stays.

        Raises:
            ValidationError: There is no such task, or another runs after it.
        """
        self._graph.remove(name)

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
        """A decorator that adds a function as a task, and returns it unchanged.

        Stacked decorators make one task, with all their schedules, events and options.

        Args:
            schedule: When it runs. With none, it runs after its dependencies, or only when fired.
            name: The task's name. The default is the function's.
            options: `after`, `middleware`, `timezone` and the rest, as for `Task`.

        Raises:
            ValidationError: As `Task` and `add` do.

        Example:
            >>> from cronroute import CronHandler
            >>> handler = CronHandler()
            >>> @handler.task("0 9 * * MON-FRI", timezone="Europe/Berlin")
            ... def digest(ctx): ...
            >>> list(handler.tasks)
            ['digest']
        """
        if callable(schedule) and not hasattr(schedule, "build"):  # used without brackets
            return self.task(name=name, **options)(schedule)

        def decorate(fn: F) -> F:
            add_decorated(self._graph, name, Task(fn, schedule, **options), options)
            return fn

        return decorate

    def on(
        self,
        source: str,
        name: str = "*",
        *,
        when: Callable[[Event], object] | None = None,
        task: str | None = None,
        **options: Unpack[TaskOptions],
    ) -> Callable[[F], F]:
        """A decorator that runs a function for events, and returns it unchanged.

        Args:
            source: The events' source, such as "github".
            name: The events' name, in which `*` stands for any text.
            when: A plain function of the event. If it returns false, the task is skipped.
            task: The task's name. The default is the function's.
            options: `after`, `middleware` and the rest, as for `Task`.

        Raises:
            ValidationError: As `Task` and `add` do, or the source is one of cronroute's own.

        Example:
            >>> from cronroute import CronHandler
            >>> handler = CronHandler()
            >>> @handler.on("shop", "order.*")
            ... def ship(ctx):
            ...     return ctx.trigger.payload
            >>> handler.run_sync(Event("shop", "order.paid", 7))["ship"].result
            7
        """
        listener = Listener.checked(source, name, when)

        def decorate(fn: F) -> F:
            new = Task(fn, **options)
            new.listeners, new.follows = (listener,), False
            add_decorated(self._graph, task, new, options)
            return fn

        return decorate

    def discover(self, package: str) -> None:
        """Import a package, such as "app.tasks", and every module under it, so decorators run.

        Raises:
            ValidationError: There is no such package.
        """
        import_tree(package)

    def validate(self) -> None:
        """Check that the tasks can all run, and load the code that a tick needs.

        The first tick does both if you haven't, but a serverless platform may bill it for that.

        Raises:
            ValidationError: For a cycle, an unknown or duplicate name, a dependency that is never
                due with its dependent, or a task that `driven_by` doesn't cover.
        """
        self._dispatcher.prepare()

    def triggers(self, dialect: str, limit: int | None = None) -> list[str]:
        """Propose a few UTC expressions whose ticks cover every task, with few idle wake-ups.

        Give them to the platform, and to `driven_by`.

        Args:
            dialect: The platform's spelling, such as "cloudflare" or "aws".
            limit: The most expressions that the platform allows.

        Raises:
            ValidationError: No such list exists, as for per-second tasks on a minute's platform.
        """
        from cronroute.schedule.compare import propose_triggers

        schedules = (bucket.schedule for bucket in self._graph.buckets.values())
        return propose_triggers(list(dict.fromkeys(schedules)), dialect, limit)

    # Running them.

    async def __call__(self, tick: Tick | Event, env: Env | None = None) -> Report:
        """Run the tasks that a tick or an event calls for, and wait for them all.

        Args:
            tick: A Tick or an Event.
            env: Anything that the tasks need. They read it as `ctx.env`.

        Returns:
            Each of those tasks' Run.

        Raises:
            TickFailed: At the end, if any of them failed. It has the report.
            UnroutedTick: The tick's `cron` belongs to no task.
            ValidationError: The tasks can't all run.
        """
        if isinstance(tick, Event):
            return (await self._dispatcher.deliver(tick, env)).raise_for_failures()
        if not isinstance(tick, Tick):
            raise ValidationError(
                f"A handler takes a Tick(cron=...) or an Event, not a {type(tick).__name__}."
            )
        return (await self._dispatcher.tick(tick, env)).raise_for_failures()

    def run_sync(self, tick: Tick | Event, env: Env | None = None) -> Report:
        """The same as `await handler(tick, env)`, for code that has no event loop.

        Raises:
            TickFailed: A task failed. It has the report.
            ValidationError: An event loop is running in this thread.
        """
        if asyncio._get_running_loop():
            raise ValidationError("An event loop is running here: use `await handler(tick)`.")
        return run_on_new_loop(self(tick, env))

    async def accept(self, event: Event, env: Env | None = None) -> asyncio.Task[Report]:
        """Start an event's tasks, and return as soon as they are claimed.

        It is for senders that can't wait for the tasks to end. Once you have answered such a
        sender, it won't send the event again if a task fails.

        Args:
            event: The event.
            env: What its tasks read as `ctx.env`.

        Returns:
            A task that gives the report, failed or not. Keep a reference to it. It is already
            done if nothing will run: the event is a duplicate, say, or the store is down.
        """
        return await self._dispatcher.accept(event, env)

    async def fire(
        self,
        name: Dependency,
        payload: Any = None,
        *,
        env: Env | None = None,
        upstream: bool = False,
        schedule_id: Id | None = None,
    ) -> Report:
        """Run one task now, with the dependents that have no schedule. A pause doesn't stop it.

        Args:
            name: The task's name or function.
            payload: What it reads as `ctx.trigger.payload`.
            env: What it reads as `ctx.env`. The default is what this process serves with.
            upstream: Whether to run its dependencies first, so that it has their results.
            schedule_id: Run it for this stored schedule, with its payload unless one is given.

        Raises:
            TickFailed: A task failed. It has the report.
            ValidationError: There is no such task or schedule.
        """
        if schedule_id is None:
            report = await self._dispatcher.fire(name, payload, upstream, env)
        else:
            report = await self._dispatcher.controls.fire(name, payload, upstream, schedule_id, env)
        return report.raise_for_failures()

    async def serve(
        self,
        env: Env | None = None,
        *,
        grace: Duration = DEFAULT_GRACE,
        until: datetime | None = None,
        on_report: Callable[[Report], object] | None = None,
    ) -> None:
        """Keep the clock, and run the tasks as they fall due, until this is cancelled.

        A task's failure is logged, and never ends it. Any number of processes can serve at once.

        Args:
            env: What the tasks read as `ctx.env`.
            grace: How long running tasks then get to finish. Those that are waiting are handed
                over to the other replicas. A second cancellation stops them at once.
            until: If given, it returns after the last instant before this time.
            on_report: Is called with the report of the runs that were claimed together, once all
                have ended.

        Raises:
            ValidationError: The handler has no store, or its tasks can't all run.
        """
        await self._dispatcher.serve(env, grace, until, on_report)

    @asynccontextmanager
    async def serving(
        self, env: Env | None = None, *, grace: Duration = DEFAULT_GRACE
    ) -> AsyncIterator[None]:
        """`serve()` in the background of an `async with` block, such as a web app's lifespan.

        Args:
            env: What the tasks read as `ctx.env`.
            grace: How long running tasks get to finish at the end of the block.

        Raises:
            ValidationError: The handler has no store, or its tasks can't all run.
        """
        server = asyncio.create_task(self._dispatcher.serve(env, grace))
        try:
            await asyncio.sleep(0)  # it has begun to keep time before the block does anything
            yield
        finally:
            try:
                await cancel_and_wait([server])
            finally:
                server.cancel()  # if the wait was itself cancelled, the grace ends too

    def serve_in_thread(
        self, env: Env | None = None, *, grace: Duration = DEFAULT_GRACE
    ) -> ServerThread:
        """`serve()` in a thread of its own, for a sync app such as Django or Flask.

        Call it in each worker process, after any fork.

        Args:
            env: What the tasks read as `ctx.env`.
            grace: How long running tasks get to finish when it stops.

        Returns:
            The running server. It stops at `.stop()`, at the end of a `with` block, or at exit.

        Raises:
            ValidationError: The handler has no store, or its tasks can't all run.
        """
        from cronroute.fleet.server_thread import ServerThread

        return ServerThread(self._dispatcher.serve(env, grace))

    # Reading and steering what the store holds.

    async def history(
        self,
        task: Dependency | None = None,
        *,
        status: str | None = None,
        limit: int = 100,
        env: Env | None = None,
        source: str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        before: str | None = None,
        schedule_id: Id | None = None,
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
        filters = status, source, since, until, before, limit
        return await self._dispatcher.controls.history(task, schedule_id, env, *filters)

    async def latest_runs(
        self, tasks: Iterable[Dependency], limit: int = 1, *, env: Env | None = None
    ) -> dict[str, list[Run]]:
        """Up to `limit` recorded runs of each of these tasks, newest first, by task.

        Args:
            tasks: Their names or functions.
            limit: The most for each.
            env: For a store that is a function of `env`.

        Raises:
            StoreUnavailable: The store can't be reached.
            ValidationError: The handler has no store.
        """
        return await self._dispatcher.controls.latest_runs(tasks, limit, env)

    async def health(
        self,
        *,
        grace: Duration = "2m",
        tasks: Iterable[Dependency] | None = None,
        env: Env | None = None,
    ) -> Health:
        """Which tasks are overdue, failing or stuck. It notices a dead fleet too.

        A task is overdue when an instant that is older than `grace` hasn't started. It is failing
        when its latest run that ended, and wasn't skipped, is failed, lost, missed or cancelled. A
        paused task is neither. For stuck, see `Task`'s `stuck_after`.

        Args:
            grace: How late an instant may be.
            tasks: Those to look at. The default is the handler's, and all stored schedules.
            env: For a store that is a function of `env`.

        Raises:
            StoreUnavailable: The store can't be reached.
            ValidationError: The handler has no store, or no such task.
        """
        return await self._dispatcher.controls.health(grace, tasks, env)

    async def pause(
        self,
        name: Dependency,
        reason: str | None = None,
        *,
        schedule_id: Id | None = None,
        env: Env | None = None,
    ) -> None:
        """Have every replica skip a task and its dependents, from its next instant until `resume`.

        A run in progress finishes. A one-off or a retry waits, and an event is deferred. `fire`,
        `rerun` and `backfill` still work.

        Args:
            name: The task. Its stored schedules pause with it.
            reason: Up to 500 characters, for whoever wonders why. None keeps an earlier one.
            schedule_id: Pause only this stored schedule.
            env: For a store that is a function of `env`.

        Raises:
            StoreUnavailable: The store can't be reached.
            ValidationError: The handler has no store, or there is no such task or schedule.
        """
        await self._dispatcher.controls.pause(name, reason, schedule_id, env)

    async def resume(
        self, name: Dependency, *, schedule_id: Id | None = None, env: Env | None = None
    ) -> None:
        """End a pause. Instants that fell inside it stay skipped, but one-offs now run.

        `name`, `schedule_id` and `env` are as for `pause`, and so are the errors.
        """
        await self._dispatcher.controls.resume(name, schedule_id, env)

    async def cancel(
        self, name: Dependency, *, schedule_id: Id | None = None, env: Env | None = None
    ) -> list[Run]:
        """Ask a task's running and waiting runs to stop, on whichever replica has them.

        Each ends as cancelled within 15 seconds, and isn't handed over or repeated. A sync task's
        thread goes on until it returns, so have it watch `ctx.cancelled`.

        Args:
            name: The task.
            schedule_id: Cancel this stored schedule's runs, and not the task's own.
            env: For a store that is a function of `env`.

        Returns:
            The runs that were asked to stop. If there are none, nothing is changed.

        Raises:
            StoreUnavailable: The store can't be reached.
            ValidationError: The handler has no store, or there is no such task or schedule.
        """
        return await self._dispatcher.controls.cancel(name, schedule_id, env)

    async def rerun(
        self,
        name: Dependency,
        at: datetime,
        *,
        upstream: bool = False,
        schedule_id: Id | None = None,
        env: Env | None = None,
    ) -> Report:
        """Run one past instant of a task again, here, with the dependents that have no schedule.

        It has the same `ctx.scheduled_at` and `ctx.idempotency_key`. History keeps both runs.

        Args:
            name: The task.
            at: One of its instants. A naive one is in the zone of the task or stored schedule.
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
        reruns = await self._dispatcher.controls.reruns("rerun()", name, upstream, schedule_id, env)
        return (await reruns.rerun(at)).raise_for_failures()

    async def backfill(
        self,
        name: Dependency,
        start: datetime,
        end: datetime,
        *,
        upstream: bool = False,
        on_progress: Callable[[Run, int, int], object] | None = None,
        env: Env | None = None,
    ) -> list[Run]:
        """Rerun each instant with `start <= t < end` that isn't done, oldest first.

        An instant is done if it succeeded, or its task called `ctx.skip`. A failure doesn't stop
        it, and calling it again continues it. A live instant goes first.

        Args:
            name: The task. Its dependents that have no schedule run with it.
            start: A naive datetime is in the task's zone.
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
        reruns = await self._dispatcher.controls.reruns("backfill()", name, upstream, None, env)
        return await reruns.backfill(start, end, on_progress)

    async def plan_backfill(
        self, name: Dependency, start: datetime, end: datetime, *, env: Env | None = None
    ) -> list[datetime]:
        """The instants that `backfill` would run, in UTC. It runs nothing.

        `name`, `start`, `end` and `env` are as for `backfill`, and so are the errors.
        """
        reruns = await self._dispatcher.controls.reruns("backfill()", name, False, None, env)
        return await reruns.plan(start, end)

    async def forget(self, name: str, *, env: Env | None = None) -> None:
        """Delete all that the store holds of a task that this handler no longer has.

        Args:
            name: The task's name.
            env: For a store that is a function of `env`.

        Raises:
            LockHeld: It is running somewhere.
            StoreUnavailable: The store can't be reached.
            ValidationError: The handler has this task, or the store has nothing of it.
        """
        await self._dispatcher.controls.forget(name, env)
