"""What every route shares: the handler, the app's settings, and the work in progress."""

import asyncio
from collections.abc import Awaitable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from starlette.exceptions import HTTPException

from cronroute import CronHandler, Report, ValidationError
from cronroute.core.report import report_of
from cronroute.hosts.web.access import Access
from cronroute.hosts.web.request_keys import RequestKeys
from cronroute.hosts.web.rows import Rows
from cronroute.hosts.web.secrets import Redactor
from cronroute.hosts.web.summary import Summary
from cronroute.runtime.tasks import cancel_and_wait

T = TypeVar("T")

SHUTDOWN_GRACE = 30  # seconds, the same as serve()'s default


@dataclass(repr=False)
class Site:
    """One app's state. Each route is a function of a Site and a request."""

    handler: CronHandler[Any]
    env: Any
    rows: Rows
    access: Access
    redact: Redactor
    max_body: int
    summary: Summary
    request_keys: RequestKeys
    backfills: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The backfills that this process is running: each task's instants done, and their total."""
    lifespan_pending: bool = False
    """Whether the user gave a lifespan that the server hasn't started."""
    _running: set[asyncio.Task[Any]] = field(default_factory=set)

    def validate(self) -> None:
        """Raise a 500 if the handler's tasks are invalid, as that isn't the request's fault."""
        try:
            self.handler.validate()
        except ValidationError as error:
            raise HTTPException(500, str(error)) from None

    async def run(self, call: Awaitable[Report]) -> Report:
        """Await a call to the handler, and return its report even if tasks failed.

        The tasks carry on if the request is cancelled.
        """
        return await asyncio.shield(self.track(asyncio.create_task(self._noting_changes(call))))

    async def _noting_changes(self, call: Awaitable[Report]) -> Report:
        report = await report_of(call)
        self.summary.mark_changed(run.task for run in report.all_runs())
        return report

    def require_store(self) -> None:
        """Raise a 501 if the handler has no store."""
        if self.handler.store is None:
            raise HTTPException(
                501, "This handler has no store, so it keeps no runs. Give it store=."
            )

    def track(self, work: asyncio.Task[T]) -> asyncio.Task[T]:
        """Keep `work` alive after its request has ended, and wait for it at shutdown."""
        self._running.add(work)
        work.add_done_callback(self._running.discard)
        return work

    async def finish_work(self) -> None:
        """At shutdown, wait for tasks that are still running. Cancel those that take too long."""
        await self.summary.close()
        deadline = asyncio.get_running_loop().time() + SHUTDOWN_GRACE
        while self._running and (left := deadline - asyncio.get_running_loop().time()) > 0:
            await asyncio.wait(set(self._running), timeout=left)
        await cancel_and_wait(set(self._running))
