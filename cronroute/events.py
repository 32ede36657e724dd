"""Events, as a layer on the core: which tasks hear one, and the work that tasks start."""

import asyncio
import inspect
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from fnmatch import fnmatchcase
from typing import Any

from cronroute.core.announce import log_run, report_failure
from cronroute.core.context import Context
from cronroute.core.occurrence import Outcome
from cronroute.core.plan import Group, groups_of, with_followers
from cronroute.core.report import Report, Status
from cronroute.core.router import Router
from cronroute.core.task import Listener
from cronroute.core.task_run import task_run_of
from cronroute.core.triggers import Event
from cronroute.errors import EmitLoop, ValidationError
from cronroute.runtime.places import current_place
from cronroute.runtime.tasks import cancel_and_wait
from cronroute.runtime.text import digest, one_line

DEPTH_LIMIT = 10

Chain = tuple[str, ...]
"""The events whose tasks emitted this one, outermost first."""

Deliver = Callable[[Event, Any, str, Chain], Awaitable[Report]]
"""Runs an event, given its env, trace id and chain."""


def route_event(router: Router, event: Event) -> tuple[list[Group], dict[str, Outcome]]:
    """The groups that the event runs, and the outcomes of the tasks whose filters refuse it."""
    with router.lock:
        router.prepare()
        nodes = router.graph.listening.get(event.source, {})
        heard = {
            name: matching
            for name, node in nodes.items()
            if (matching := [each for each in node.task.listeners if _hears(each, event)])
        }
        groups = groups_of(with_followers(nodes[name] for name in heard))
    refusals = {name: _refusal(listeners, event) for name, listeners in heard.items()}
    return groups, {name: outcome for name, outcome in refusals.items() if outcome}


def _hears(listener: Listener, event: Event) -> bool:
    pattern = listener.name.replace("[", "[[]").replace("?", "[?]")  # only * is special
    return listener.source == event.source and fnmatchcase(event.name, pattern)


def _refusal(listeners: list[Listener], event: Event) -> Outcome | None:
    try:
        if any(listener.when is None or listener.when(event) for listener in listeners):
            return None
    except Exception as error:
        return Outcome.failure(error, "its filter raised ")
    return Outcome(Status.SKIPPED, "filtered out")


class FollowUps:
    """The emitted events and background work of one execution: a `core.execute.BackgroundWork`."""

    def __init__(self, deliver: Deliver, chain: Chain) -> None:
        self._deliver = deliver
        self._chain = chain
        self._loop = asyncio.get_running_loop()
        self._work: list[tuple[asyncio.Task[Report], Report]] = []  # each with its parent's
        self._emitted: dict[str, Counter[int]] = {}  # by content: how many times in each attempt
        self._count = 0
        self._is_open = True

    async def finish(self) -> None:
        for task, report in self._work:  # it may grow meanwhile
            await asyncio.wait([task])
            if not task.cancelled() and (follow_up := task.result()):
                report.follow_ups.append(follow_up)
                report.deferred |= follow_up.deferred

    async def close(self) -> None:
        self._is_open, work, self._work = False, self._work, []
        await cancel_and_wait(task for task, _ in work)

    def emit(self, ctx: Context[Any], event: Event, has_id: bool, delay: float) -> None:
        chain = (*self._chain, f"{event.source}/{event.name}")
        if len(chain) > DEPTH_LIMIT:
            raise EmitLoop(
                f"Events have emitted events past the depth limit of {DEPTH_LIMIT}:"
                f" {one_line(' -> '.join(chain))}. Is this a loop?"
            )
        self._check_open()
        if not has_id and (content := _content_digest(ctx, event)):
            # The same id on each attempt and redelivery, so that what has succeeded isn't repeated.
            times = self._emitted.setdefault(content, Counter())
            sent_before = max(times.values(), default=0)
            times[ctx.attempt] += 1
            if times[ctx.attempt] <= sent_before:
                return
            stable_id = f"{content}.{times[ctx.attempt]}"
            event = Event(event.source, event.name, event.payload, id=stable_id)
        self._count += 1
        trace_id = f"{ctx.trace_id}.{self._count}"

        async def deliver() -> Report:
            current_place.set(None)  # its parent doesn't wait for it, so it needs its own place
            await asyncio.sleep(delay)
            return await self._deliver(event, ctx.env, trace_id, chain)

        self._start(ctx, deliver)

    def wait_until(self, ctx: Context[Any], work: Awaitable[Any]) -> None:
        if not inspect.isawaitable(work):
            raise ValidationError(f"wait_until takes an awaitable, not {work!r:.60}.")

        task_run = task_run_of(ctx)

        async def watch() -> Report:
            try:
                await work
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                if not self._is_open:
                    raise
                outcome = Outcome.failure(error, "its background work raised ")
                run = task_run.occurrence.new_run(ctx.task, *outcome[:3])
            else:
                return Report()
            log_run(run)
            await report_failure(task_run.node, ctx, run)
            return Report({ctx.task: run})

        self._start(ctx, watch)

    def _check_open(self) -> None:
        if not self._is_open:
            raise ValidationError("This run's call has ended, so nothing would wait for the work.")

    def _start(self, ctx: Context[Any], work: Callable[[], Coroutine[Any, Any, Report]]) -> None:
        self._check_open()
        if asyncio._get_running_loop() is self._loop:
            task, occurrence = self._loop.create_task(work()), task_run_of(ctx).occurrence
            self._work.append((task, occurrence.report))
            occurrence.background_work.setdefault(ctx.task, []).append(task)
        else:
            self._loop.call_soon_threadsafe(self._start, ctx, work)


def _content_digest(ctx: Context[Any], event: Event) -> str | None:
    try:
        return digest(ctx.idempotency_key, event.source, event.name, event.payload)
    except (TypeError, ValueError, RecursionError):  # the payload isn't JSON
        return None
