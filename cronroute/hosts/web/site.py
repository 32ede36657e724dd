"""What every route shares."""

import asyncio
from collections.abc import Awaitable
from dataclasses import dataclass, field
from typing import Any

from starlette.exceptions import HTTPException

from cronroute.core.report import Report, report_of
from cronroute.errors import ValidationError
from cronroute.handler import CronHandler
from cronroute.hosts.web.access import Access
from cronroute.hosts.web.secrets import Redactor


@dataclass(repr=False)
class Site:
    handler: CronHandler[Any]
    env: Any
    access: Access
    redact: Redactor
    max_body: int
    _running: set[asyncio.Task[Report]] = field(default_factory=set)

    def validate(self) -> None:
        """Tasks that can't all run are no fault of the request's."""
        try:
            self.handler.validate()
        except ValidationError as error:
            raise HTTPException(500, str(error)) from None

    async def run(self, call: Awaitable[Report]) -> Report:
        """The report, failed or not. The work goes on even if its request is cancelled."""
        task = asyncio.create_task(report_of(call))
        self._running.add(task)  # the loop's own reference is weak
        task.add_done_callback(self._running.discard)
        return await asyncio.shield(task)
