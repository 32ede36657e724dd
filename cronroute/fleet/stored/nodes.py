"""Makes a stored schedule look like a task of its own, to the core and to the claims."""

from __future__ import annotations

import json
from datetime import UTC
from functools import lru_cache
from typing import Any

from cronroute.core.node import Node
from cronroute.core.plan import Group, Job
from cronroute.core.router import Router
from cronroute.core.triggers import check_name
from cronroute.errors import ValidationError
from cronroute.fleet.format import Definition, ScheduleRows, TaskRows
from cronroute.fleet.transactions import Steps, Transactions
from cronroute.schedule import Schedule, bind_schedule
from cronroute.stores.protocol import Store


class Target:
    """A task, as it runs by its own schedule or by one stored schedule."""

    __slots__ = ("definition", "node", "rows", "schedule")

    def __init__(
        self, node: Node, rows: ScheduleRows | None = None, definition: Definition | None = None
    ) -> None:
        self.rows = rows
        self.definition = definition
        self.schedule = schedule_of(definition) if definition else None
        self.node = self.adapt(node)

    @property
    def schedule_id(self) -> str | None:
        return self.rows.id if self.rows else None

    @property
    def payload(self) -> Any:
        return json.loads(self.definition.payload_json) if self.definition else None

    def adapt(self, node: Node) -> Node:
        """A task that runs with this one, on this schedule."""
        return node if self.schedule is None else node.on_schedule(self.schedule)

    def rows_of(self, node: Node) -> TaskRows:
        return TaskRows(node.name, self.rows)

    def groups(self, router: Router, upstream_at: int | None) -> list[Group]:
        """It and its followers. With `upstream_at`, also its dependencies that were due then."""
        root = self.rows and self.rows.task

        def is_needed(node: Node) -> bool:
            return node.origin == root if root else node.is_due(upstream_at or 0)

        groups = router.groups_from(self.node.name, None if upstream_at is None else is_needed)
        return [on_schedule(group, self.schedule) for group in groups] if self.schedule else groups

    def check_exists(self) -> Steps[None]:
        """In a step, so that it leaves no rows behind for a schedule that has just been deleted."""
        if self.rows and (yield [self.rows.definition]) == [None]:
            raise _no_such_schedule(self.rows)


def on_schedule(group: Group, schedule: Schedule) -> Group:
    """The same tasks, due by a stored schedule."""
    jobs = {job.node.name: Job(job.node.on_schedule(schedule), job.after, []) for job in group}
    for job in group:
        jobs[job.node.name].dependents.extend(jobs[each.node.name] for each in job.dependents)
    return list(jobs.values())


def schedule_of(definition: Definition) -> Schedule:
    return _read_schedule(definition.schedule)


@lru_cache(1024)  # those that are due together mostly have the same text
def _read_schedule(text: str) -> Schedule:
    return bind_schedule(text, timezone=None, default_zone=UTC, seed="")


def check_id(id: object) -> str:
    """A schedule's id as text. A database's integer key will do."""
    return check_name(str(id) if type(id) is int else id, "A schedule's id")


def rows_of(router: Router, name: str, schedule_id: str | None) -> TaskRows:
    """The rows of a task, which the handler need not have. A follower's go with its origin's."""
    if schedule_id is None:
        return TaskRows(name)
    router.prepare()
    node = router.graph.nodes.get(name)
    return TaskRows(name, ScheduleRows(node.origin if node else name, check_id(schedule_id)))


async def find_target(store: Store, router: Router, name: str, schedule_id: str | None) -> Target:
    """Raises ValidationError if there is no such task or schedule."""
    router.prepare()
    node = router.graph.named(name)
    if schedule_id is None:
        return Target(node)
    rows = ScheduleRows(node.origin, check_id(schedule_id))
    (row,) = await Transactions(store).read([rows.definition])
    if row is None:
        raise _no_such_schedule(rows)
    return Target(node, rows, Definition.read(row))


def _no_such_schedule(rows: ScheduleRows) -> ValidationError:
    return ValidationError(f"{rows.task!r} has no stored schedule with the id {rows.id!r:.60}.")
