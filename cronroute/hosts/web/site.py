"""What every route shares: the handler, the app's settings, and the work in progress."""

import asyncio
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from cronroute import (
    CronHandler,
    Health,
    Problem,
    Report,
    Run,
    StoredSchedule,
    StoreUnavailable,
    ValidationError,
)
from cronroute.core.report import report_of
from cronroute.hosts.overview import WENT_WRONG, AsJson
from cronroute.hosts.web.access import Access
from cronroute.hosts.web.messages import as_client_error, reply
from cronroute.hosts.web.secrets import Redactor
from cronroute.runtime.clock import clock
from cronroute.runtime.tasks import cancel_and_wait
from cronroute.runtime.text import digest, new_id

T = TypeVar("T")

SHUTDOWN_GRACE = 25  # seconds, the same as serve()'s default
KEY_SECONDS = 24 * 3600  # how long an Idempotency-Key is remembered
MOST_KEYS_IN_MEMORY = 10_000


@dataclass(repr=False)
class Site:
    """One app's state. Each route is a function of a Site and a request."""

    handler: CronHandler[Any]
    env: Any
    access: Access
    redact: Redactor
    max_body: int
    overdue_after: float
    last_health: tuple[float, Health] | None = None
    """When all the tasks' health was last read, and what it was. The page shows it in an outage."""
    backfills: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The backfills that this process is running: each task's instants done, and their total."""
    lifespan_pending: bool = False
    """Whether the user gave a lifespan that the server hasn't started."""
    _running: set[asyncio.Task[Any]] = field(default_factory=set)
    _used_keys: dict[str, None] = field(default_factory=dict)  # for a handler with no store

    @property
    def as_json(self) -> AsJson:
        return AsJson(self.handler, self.redact)

    def reply_with_runs(self, runs: Sequence[Run], status: int = 200) -> Response:
        """Reply with these runs. One that failed or was cancelled overrides `status`."""
        if errors := [run.error for run in runs if run.status in WENT_WRONG]:
            status = 503 if all(isinstance(error, StoreUnavailable) for error in errors) else 500
        return reply({"ok": status == 200, "runs": list(map(self.as_json.run, runs))}, status)

    def validate(self) -> None:
        """Raise a 500 if the handler's tasks are invalid, as that isn't the request's fault."""
        try:
            self.handler.validate()
        except ValidationError as error:
            raise HTTPException(500, str(error)) from None

    def task_named(self, request: Request, name: str | None) -> str:
        """Return the task's name that is in the path, or else `name`. An unknown one is a 404."""
        with as_client_error(404):
            return self.handler.view.task(request.path_params.get("task_name", name or "")).name

    async def run(self, call: Awaitable[Report]) -> Report:
        """Await a call to the handler, and return its report even if tasks failed.

        The tasks carry on if the request is cancelled.
        """
        return await asyncio.shield(self.track(report_of(call)))

    async def read_health(self) -> Health:
        """Return the health of all the tasks, and remember it. Raises StoreUnavailable."""
        began = clock().time()
        health = await self.handler.health(grace=self.overdue_after, env=self.env)
        self.last_health = began, health
        return health

    def problems_of(self, stored: StoredSchedule) -> list[Problem]:
        """A stored schedule's problems, where being overdue takes `overdue_after`."""
        late = clock().time() - self.overdue_after
        return [p for p in stored.problems if p.kind != "overdue" or p.since.timestamp() <= late]

    async def refuse_repeat(self, request: Request, action: str, task: str) -> None:
        """Raise a 409 if the request's `Idempotency-Key` was used before for this action and task.

        A browser or a proxy may send a POST again when its connection breaks, and so may a person
        who got no answer.
        """
        if not (offered := request.headers.get("idempotency-key")):
            return
        key, mine = f"web-requests/{digest(action, task, offered)}", new_id()
        first = await self.handler.view.remember(key, mine, KEY_SECONDS, self.env)
        if first != mine or key in self._used_keys:
            raise HTTPException(
                409, "This request had already arrived, so it wasn't run again. See the history."
            )
        self._used_keys[key] = None
        if len(self._used_keys) > MOST_KEYS_IN_MEMORY:
            del self._used_keys[next(iter(self._used_keys))]

    def require_store(self) -> None:
        if self.handler.store is None:
            raise HTTPException(
                501, "This handler has no store, so it keeps no runs. Give it store=."
            )

    def track(self, call: Awaitable[T]) -> asyncio.Task[T]:
        """Keep a call going after its request has ended, and wait for it at shutdown."""
        work = asyncio.ensure_future(call)
        self._running.add(work)
        work.add_done_callback(self._running.discard)
        return work

    async def finish_work(self) -> None:
        """At shutdown, wait for tasks that are still running. Cancel those that take too long."""
        deadline = asyncio.get_running_loop().time() + SHUTDOWN_GRACE
        while self._running and (left := deadline - asyncio.get_running_loop().time()) > 0:
            await asyncio.wait(set(self._running), timeout=left)
        await cancel_and_wait(set(self._running))
