"""The core's one seam: whoever keeps the promises of a fleet does it through these two protocols.

A ledger claims all the groups of an occurrence before any task starts, and gives a ticket for each
task that it guards. With no store there is no ledger, and no task has a ticket.
"""

from __future__ import annotations

from collections.abc import Awaitable, Collection, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from cronroute.core.context import Context
    from cronroute.core.occurrence import Occurrence, Outcome
    from cronroute.core.plan import Group
    from cronroute.core.report import Run


class Ticket(Protocol):
    """One task's right to run. `admit` and `start` raise Settled if it has lost that right."""

    def open(self, ctx: Context[Any]) -> Outcome | None:
        """The task's turn has come. Returns its outcome, if it must not run."""

    async def admit(self, ctx: Context[Any]) -> None:
        """It has a place, but its middleware may yet make it wait."""

    async def start(self, ctx: Context[Any]) -> None:
        """Nothing is left to wait for: take its lease, and commit that it has started."""

    def finish(self, run: Run, thread: Future[Run] | None) -> Awaitable[object] | None:
        """Record the run, and free its keys. Await what it returns to be sure that they are free.

        If the function is still running in a thread, `thread` gives the run as it really ends.
        """


class Ledger(Protocol):
    def claim(
        self, occurrence: Occurrence, groups: Sequence[Group], placed: Collection[str]
    ) -> AbstractAsyncContextManager[Mapping[str, Ticket]]:
        """Claim the groups, and give the tickets by task. `placed` need not wait for a place."""
