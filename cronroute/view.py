"""What a host, such as the command line or the status page, knows of a handler's inside."""

from collections.abc import Iterator, Mapping
from datetime import tzinfo
from typing import TYPE_CHECKING, Any, Protocol

from cronroute.core.task import DEFAULT_CATCH_UP as DEFAULT_CATCH_UP
from cronroute.core.task import Task
from cronroute.core.triggers import Tick
from cronroute.dispatch import Dispatcher
from cronroute.schedule import Schedule

if TYPE_CHECKING:
    from cronroute.stores import Store


class TaskInfo(Protocol):
    """A task, with what its handler has worked out about it."""

    @property
    def name(self) -> str:
        """The name that it was added under."""

    @property
    def task(self) -> Task:
        """The task as it was declared, with its schedule in its zone."""

    @property
    def after(self) -> tuple[str, ...]:
        """The names of its dependencies."""

    @property
    def follows(self) -> bool:
        """Whether it has no schedule of its own, and runs whenever its dependencies do."""

    @property
    def schedules(self) -> tuple[Schedule, ...]:
        """It is due at the instants that all of these share. Empty if it is never due."""

    @property
    def dependents(self) -> Mapping[str, "TaskInfo"]:
        """The tasks that run after it, by name."""

    @property
    def origin(self) -> str:
        """The task whose stored schedules it runs for: the first of its chain."""

    @property
    def timezone(self) -> tzinfo:
        """The zone of its `ctx.local_time`, in which a naive time for it is read."""

    def is_due(self, instant: int) -> bool:
        """Whether it is due at this Unix time."""

    def instants(self, first: int, last: int, *, forward: bool = False) -> Iterator[int]:
        """The Unix times from `first` to `last` at which it is due: latest first by default."""


class HandlerView:
    """What `handler.view` gives. Call `handler.validate()` first: it works out the dependencies."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._router = dispatcher, dispatcher.router
        self.accepts_any_tick = dispatcher.on_no_match is not None
        """Whether `on_no_match` takes the ticks that belong to no task."""

    def tasks(self) -> list[TaskInfo]:
        """Every task, in the order they were added."""
        with self._router.lock:
            return list(self._router.graph.nodes.values())

    def task(self, name: str) -> TaskInfo:
        """The task with this name, or a ValidationError that suggests the closest one."""
        return self._router.graph.named(name)

    @property
    def drivers(self) -> tuple[Schedule, ...]:
        """The schedules of `driven_by`."""
        return self._router.drivers.schedules

    @property
    def tick_schedules(self) -> tuple[Schedule, ...]:
        """The schedules whose ticks the handler expects: its drivers, or else its tasks' own."""
        buckets = list(self._router.graph.buckets.values())
        return self.drivers or tuple(
            dict.fromkeys(part for bucket in buckets for part in bucket.schedule.parts)
        )

    @property
    def remembers_instants(self) -> bool:
        """Whether it has a store, or a task has `with_lock`. A tick then uses up its instant."""
        return self._dispatcher.needs_fleet

    def would_run(self, tick: Tick) -> set[str]:
        """The names of the tasks that this tick runs. Raises UnroutedTick for an unknown `cron`."""
        return {job.node.name for group in self._router.route(tick).groups for job in group}

    def store(self, env: Any = None) -> "Store | None":
        """The handler's store, if it has one. A function that gives it is called with `env`."""
        if self._dispatcher.store is None:
            return None
        return self._dispatcher.controls.open("a host", env).store

    async def recall(self, key: str, env: Any = None) -> str | None:
        """What any replica has had `remember` keep under `key`, in the store for `env`."""
        if self._dispatcher.store is None:
            return None
        return (await self._dispatcher.controls.open("a host", env).read([key]))[0]

    async def remember(self, key: str, value: str, ttl: float, env: Any = None) -> str:
        """Keep `value` under `key` for `ttl` seconds, unless it has one. Returns the one it has.

        It raises StoreUnavailable, as `recall` does. With no store for `env`, it keeps nothing.
        """
        if (known := await self.recall(key, env)) or self._dispatcher.store is None:
            return known or value
        return await self._dispatcher.controls.open("a host", env).set_default(key, value, ttl)
