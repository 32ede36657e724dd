"""What a control acts on: a task, as it runs by its own schedule or by one stored schedule."""

import json
from datetime import tzinfo
from functools import partial
from typing import Any, NamedTuple

from cronroute.core.node import Node
from cronroute.core.occurrence import Occurrence
from cronroute.core.plan import Group
from cronroute.core.report import Report
from cronroute.errors import ValidationError
from cronroute.fleet.format import Definition, ScheduleRows, State, TaskRows
from cronroute.fleet.records import with_followers
from cronroute.fleet.replica import Replica
from cronroute.fleet.timing import Timing, declared, timing_of_text
from cronroute.fleet.transactions import Steps, Transactions
from cronroute.stores.protocol import Change


class Target(NamedTuple):
    replica: Replica
    view: Transactions
    env: Any
    node: Node
    rows: TaskRows
    definition: Definition | None

    @property
    def timing(self) -> Timing:
        if self.definition is None:
            return declared(self.node).timing
        return timing_of_text(self.definition.schedule)

    @property
    def zone(self) -> tzinfo:
        return self.node.zone_under(self.timing.zone if self.definition else None)

    @property
    def payload(self) -> Any:
        return json.loads(self.definition.payload_json) if self.definition else None

    def groups(self, upstream: bool, instant: int | None = None) -> list[Group]:
        """It and its followers. With `upstream`, also its dependencies that `instant` has."""

        def is_needed(node: Node) -> bool:
            if self.rows.schedule:
                return node.origin == self.rows.schedule.task
            return instant is None or node.is_due(instant)

        return self.replica.router.groups_from(self.node.name, is_needed if upstream else None)

    async def run(self, occurrence: Occurrence, groups: list[Group]) -> Report:
        """Run these groups by hand, for its stored schedule if it has one."""
        if schedule := self.rows.schedule:
            occurrence.schedule_id, occurrence.schedule_task = schedule.id, schedule.task
            occurrence.timezone = self.timing.zone
            names = [job.node.name for group in groups for job in group]
            await self.view.run([partial(self.noting_followers, names)])
        execution = self.replica.new_execution()
        return await self.replica.run(self.view.store, occurrence, groups, execution)

    def noting_followers(self, tasks: list[str], change: Change) -> Steps[None]:
        """In a step, so that it leaves no rows behind for a schedule that has just been deleted."""
        if schedule := self.rows.schedule:
            key = TaskRows(schedule.task, schedule).state
            definition, row = yield [schedule.definition, key]
            if definition is None:
                raise no_such_schedule(schedule)
            state = State.read(row)
            if (noted := with_followers(state, schedule.task, tasks)) is not state:
                change.put[key] = str(noted)


def no_such_schedule(rows: ScheduleRows) -> ValidationError:
    return ValidationError(f"{rows.task!r} has no stored schedule with the id {rows.id!r:.60}.")
