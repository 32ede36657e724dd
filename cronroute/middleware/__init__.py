"""Wrappers for a task: `async def middleware(ctx, call_next)`."""

from cronroute.middleware.jitter import with_jitter
from cronroute.middleware.lock import acquire_lock, with_lock
from cronroute.middleware.reporting import with_error_reporting
from cronroute.middleware.retry import with_retry
from cronroute.middleware.stack import CallNext, Middleware
from cronroute.middleware.timeout import with_timeout

__all__ = [
    "CallNext",
    "Middleware",
    "acquire_lock",
    "with_error_reporting",
    "with_jitter",
    "with_lock",
    "with_retry",
    "with_timeout",
]
