"""Runs a handler's ticks and events. It loads the fleet only for a store or a lock."""

from __future__ import annotations

import asyncio
import inspect
import math
from collections.abc import Callable, Coroutine, Sequence
from datetime import datetime
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Any

from cronroute.core.execute import Execution
from cronroute.core.occurrence import Occurrence, Once
from cronroute.core.plan import Group
from cronroute.core.report import Report, Status
from cronroute.core.router import Router
from cronroute.core.task import Dependency
from cronroute.core.triggers import Event, Tick, in_utc
from cronroute.errors import UnroutedTick, ValidationError
from cronroute.events import Chain, FollowUps, route_event
from cronroute.runtime.arguments import Duration, count, seconds
from cronroute.runtime.clock import clock
from cronroute.runtime.places import Places
from cronroute.runtime.tasks import cancel_and_wait

if TYPE_CHECKING:
    from cronroute.fleet.controls import Controls
    from cronroute.fleet.replica import Replica
    from cronroute.stores.source import StoreSource


class Dispatcher:
    """Its methods return a report whether or not the tasks have failed."""

    def __init__(
        self, router: Router, concurrency: int | None, on_no_match: Callable[[Tick], object] | None
    ) -> None:
        if on_no_match is not None and not callable(on_no_match):
            raise ValidationError("on_no_match is a function that takes the tick.")
        self.router, self.on_no_match = router, on_no_match
        self.store: StoreSource | None = None
        self._places = Places(None if concurrency is None else count(concurrency, "concurrency"))

    @property
    def needs_fleet(self) -> bool:
        return self.store is not None or bool(self.router.graph.locked)

    def prepare(self) -> None:
        self.router.graph.validate()
        if self.needs_fleet:
            import_module("cronroute.fleet.ticks")

    async def tick(self, tick: Tick, env: Any) -> Report:
        try:
            route = self.router.route(tick)
        except UnroutedTick:
            if self.on_no_match is None:
                raise
            if inspect.isawaitable(pending := self.on_no_match(tick)):
                await pending
            return Report()
        occurrence = Occurrence.of_instant(tick, route.instant, env)
        if self.store is None:
            report = await self._run(occurrence, route.groups)
        else:  # it catches up too, and runs the stored schedules that are due
            from cronroute.fleet.ticks import run_tick

            report = await run_tick(self._replica, self.store, tick, route, env)
        for name, reason in route.elsewhere.items():
            report.add(occurrence.new_run(name, Status.SKIPPED, reason))
        return report

    async def deliver(
        self,
        event: Event,
        env: Any,
        trace_id: str | None = None,
        chain: Chain = (),
        on_claimed: Callable[[], object] | None = None,
    ) -> Report:
        groups, filtered = route_event(self.router, event)
        occurrence = Occurrence.of_event(event, clock().time(), env, Once.UNTIL_SUCCESS, trace_id)
        occurrence.settled = filtered
        return await self._run(occurrence, groups, chain, on_claimed)

    async def accept(self, event: Event, env: Any) -> asyncio.Task[Report]:
        if not isinstance(event, Event):
            raise ValidationError(f"accept() takes an Event, not a {type(event).__name__}.")
        claimed = asyncio.Event()
        work = asyncio.create_task(self.deliver(event, env, on_claimed=claimed.set))
        work.add_done_callback(lambda _: claimed.set())
        try:
            await claimed.wait()
        except BaseException:
            await cancel_and_wait([work])
            raise
        return work

    async def fire(self, task: Dependency, payload: Any, upstream: bool, env: Any) -> Report:
        if "_replica" in vars(self):  # or this process can't be serving
            env = self._replica.env_or_served(env)
        is_wanted = (lambda node: True) if upstream else None
        groups = self.router.groups_from(self.router.graph.name_for(task), is_wanted)
        return await self._run(Occurrence.of_fire(payload, clock().time(), env), groups)

    def serve(
        self,
        env: Any,
        grace: Duration,
        until: datetime | None = None,
        on_report: Callable[[Report], object] | None = None,
    ) -> Coroutine[Any, Any, None]:
        """It checks its arguments at once, and serves when the result is awaited."""
        from cronroute.fleet.serve import Server

        self.prepare()
        server = Server(self._replica, self._store_for("serve()"), env, on_report)
        end = math.inf if until is None else in_utc(until, "until").timestamp()
        return server.serve(seconds(grace, "grace"), end)

    async def _run(
        self,
        occurrence: Occurrence,
        groups: Sequence[Group],
        chain: Chain = (),
        on_claimed: Callable[[], object] | None = None,
    ) -> Report:
        """Run an event or a fire, or with no store an instant."""
        execution = self._new_execution(chain)
        is_tick = isinstance(occurrence.trigger, Tick)  # one that runs nothing still sweeps
        if (groups or is_tick) and self.needs_fleet:
            return await self._replica.run(self.store, occurrence, groups, execution, on_claimed)
        for group in groups:
            execution.add(occurrence, group)
        if groups and on_claimed:
            on_claimed()
        await execution.run()
        return occurrence.report

    def _new_execution(self, chain: Chain = ()) -> Execution:
        return Execution(self._places.for_caller(), FollowUps(self.deliver, chain))

    def _store_for(self, feature: str) -> StoreSource:
        from cronroute.stores.source import simulated_store

        store = simulated_store.get() or self.store
        if store is None:
            raise ValidationError(
                f"{feature} needs a store, so that several processes never repeat a task. For one"
                ' machine: CronHandler(store=SQLiteStore("cronroute.db")), from cronroute.stores.'
            )
        return store

    @cached_property
    def controls(self) -> Controls:
        from cronroute.fleet.controls import Controls

        return Controls(self._replica, self._store_for)

    @cached_property
    def _replica(self) -> Replica:
        from cronroute.fleet.replica import Replica

        return Replica(self.router, self._places, self._new_execution)
