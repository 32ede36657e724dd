"""What happened: one Run for each task, and a Report for each tick or event."""

from collections.abc import Awaitable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from cronroute.errors import TickFailed
from cronroute.fleet.rows import Status as Status

LONGEST_REASON = 500
MOST_NAMED = 5


@dataclass(slots=True)
class Run:
    """One task's outcome for one instant or event."""

    task: str
    scheduled_at: datetime
    status: Status
    reason: str | None = None
    result: Any = None
    error: BaseException | None = None
    attempts: int = 0
    started_at: datetime | None = None
    duration: float | None = None  # seconds
    trace_id: str = ""
    source: str = "cron"
    event: str = "tick"
    event_id: str | None = None
    cursor: str | None = field(default=None, repr=False)  # for history(before=...)


class Report(Mapping[str, Run]):
    """Each routed task's Run, by name."""

    def __init__(self, runs: dict[str, Run] | None = None) -> None:
        self._runs = {} if runs is None else runs
        self.follow_ups: list[Report] = []
        """The reports of the events that its tasks emitted, and of other work in the same call."""
        self.deferred = False
        """Whether a task was skipped as it, or its key, is busy: an event should come again."""

    def __getitem__(self, task: str) -> Run:
        return self._runs[task]

    def __iter__(self) -> Iterator[str]:
        return iter(self._runs)

    def __len__(self) -> int:
        return len(self._runs)

    def all_runs(self) -> list[Run]:
        """Its runs, then those of its follow-ups."""
        return [*self._runs.values(), *(run for r in self.follow_ups for run in r.all_runs())]

    @property
    def failures(self) -> list[Run]:
        failed = Status.FAILED
        return [run for run in self.all_runs() if run.status is failed]

    @property
    def ok(self) -> bool:
        return not self.failures

    def raise_for_failures(self) -> "Report":
        if not (failures := self.failures):
            return self
        named = [f"{run.task!r} ({one_line(run.reason or '')})" for run in failures[:MOST_NAMED]]
        more = f" and {len(failures) - MOST_NAMED} more" * (len(failures) > MOST_NAMED)
        message = f"{len(failures)} of {len(self.all_runs())} failed: {', '.join(named)}{more}"
        errors = {id(run.error): run.error for run in failures if run.error is not None}
        raise TickFailed(message, self) from BaseExceptionGroup("failures", list(errors.values()))

    def __repr__(self) -> str:
        return f"Report({ {name: str(run.status) for name, run in self._runs.items()} })"

    def __str__(self) -> str:
        runs = self.all_runs()
        width = max((len(one_line(run.task)) for run in runs), default=0)
        lines = [f"{one_line(run.task):{width}}  {outcome(run)}" for run in runs]
        return "\n".join(lines) or "Nothing was due."


async def report_of(call: Awaitable[Report]) -> Report:
    """The call's report, failed or not. Each failure's traceback is already in the log."""
    try:
        return await call
    except TickFailed as failed:
        return failed.report


def outcome(run: Run) -> str:
    """Such as "failed in 1.2 s after 3 attempts: OSError: disk full"."""
    text = str(run.status)
    if run.duration is not None:
        text += (
            f" in {run.duration:.1f} s" if run.duration >= 1 else f" in {run.duration * 1e3:.0f} ms"
        )
    if run.attempts > 1:
        text += f" after {run.attempts} attempts"
    return f"{text}: {one_line(run.reason)}" if run.reason else text


def explain(error: BaseException) -> str:
    text = type(error).__name__
    with suppress(Exception):  # its __str__ may be broken too
        text += f": {error}" if str(error) else ""
    return text[:LONGEST_REASON]


def one_line(text: str) -> str:
    """With line breaks and terminal codes escaped, so that text can't pose as other output."""
    return (
        text
        if text.isprintable()
        else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
    )
