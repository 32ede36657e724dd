"""Scheduled tasks, right in every time zone and once per instant across a fleet."""

from cronroute.errors import (
    CronrouteError,
    EmitLoop,
    InvalidCron,
    IsolationError,
    LockHeld,
    LockLost,
    MissingDependency,
    NoMoreRuns,
    NotHandled,
    RecordedError,
    StoreTooNew,
    StoreUnavailable,
    TaskTimeout,
    TickFailed,
    UnroutedTick,
    ValidationError,
)
from cronroute.schedule import (
    Schedule,
    describe_cron,
    is_valid_cron,
    match_cron,
    next_run,
    parse_cron,
)

# These load on first use, so that `next_run` alone pays for no asyncio.
_LAZY = {
    "schedule.builder": ("cron",),
    "fleet.leases": ("Lease",),
    "middleware": (
        "CallNext",
        "Middleware",
        "acquire_lock",
        "with_error_reporting",
        "with_jitter",
        "with_lock",
        "with_retry",
        "with_timeout",
    ),
    "core.context": ("Context",),
    "handler": ("CronHandler",),
    "core.report": ("Report", "Run", "Status"),
    "core.task": ("Task",),
    "core.triggers": ("Event", "Tick"),
}

TYPE_CHECKING = False
if TYPE_CHECKING:
    from cronroute.core.context import Context
    from cronroute.core.report import Report, Run, Status
    from cronroute.core.task import Task
    from cronroute.core.triggers import Event, Tick
    from cronroute.fleet.leases import Lease
    from cronroute.handler import CronHandler
    from cronroute.middleware import (
        CallNext,
        Middleware,
        acquire_lock,
        with_error_reporting,
        with_jitter,
        with_lock,
        with_retry,
        with_timeout,
    )
    from cronroute.schedule.builder import cron
else:

    def __getattr__(name: str) -> object:
        from importlib import import_module

        for module, names in _LAZY.items():
            if name in names:
                return globals().setdefault(
                    name, getattr(import_module(f"{__name__}.{module}"), name)
                )
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "CallNext",
    "Context",
    "CronHandler",
    "CronrouteError",
    "EmitLoop",
    "Event",
    "InvalidCron",
    "IsolationError",
    "Lease",
    "LockHeld",
    "LockLost",
    "Middleware",
    "MissingDependency",
    "NoMoreRuns",
    "NotHandled",
    "RecordedError",
    "Report",
    "Run",
    "Schedule",
    "Status",
    "StoreTooNew",
    "StoreUnavailable",
    "Task",
    "TaskTimeout",
    "Tick",
    "TickFailed",
    "UnroutedTick",
    "ValidationError",
    "acquire_lock",
    "cron",
    "describe_cron",
    "is_valid_cron",
    "match_cron",
    "next_run",
    "parse_cron",
    "with_error_reporting",
    "with_jitter",
    "with_lock",
    "with_retry",
    "with_timeout",
]
