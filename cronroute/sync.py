"""`handler.sync`: the handler's coroutine methods as blocking calls, with the same types."""

from collections.abc import Callable, Coroutine, Iterable, Mapping
from functools import wraps
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, cast

from cronroute.core.context import Env
from cronroute.fleet.schedules import Schedules
from cronroute.handler import CronHandler
from cronroute.runtime.blocking import run_on_new_loop, run_on_shared_loop, run_without_loop
from cronroute.runtime.process import is_uwsgi_master

P = ParamSpec("P")
T = TypeVar("T")


def _blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]], *, runs_tasks: bool = False
) -> Callable[Concatenate[Any, P], T]:
    """A method that calls its namesake on `self._target`, and waits for the result."""

    @wraps(method)
    def call(self: Any, /, *args: P.args, **options: P.kwargs) -> T:
        work: Coroutine[Any, Any, T] = getattr(self._target, method.__name__)(*args, **options)
        if options.get("connection") is not None:  # a connection belongs to the caller's thread
            return run_without_loop(work)
        if runs_tasks or is_uwsgi_master():
            return run_on_new_loop(work)
        return run_on_shared_loop(work)

    return call


def _listing_first(put_many: Callable[P, T]) -> Callable[P, T]:
    """A generator of schedules may read the app's database, which only the caller's thread can."""

    @wraps(put_many)
    def call(self: Any, task: Any, schedules: Any, **options: Any) -> T:
        if isinstance(schedules, Iterable) and not isinstance(schedules, Mapping | str):
            schedules = list(schedules)
        return put_many(self, task, schedules, **options)

    return cast("Callable[P, T]", call)


class SyncSchedules:
    """`handler.sync.schedules`: each method of `handler.schedules`, as a blocking call."""

    def __init__(self, schedules: Schedules) -> None:
        self._target = schedules

    put = _blocking(Schedules.put)
    put_many = _listing_first(_blocking(Schedules.put_many))
    get = _blocking(Schedules.get)
    list = _blocking(Schedules.list)
    tasks = _blocking(Schedules.tasks)
    delete = _blocking(Schedules.delete)


class SyncHandler(Generic[Env]):
    """`handler.sync`: each coroutine method that steers or reads, as a blocking call.

    Example:
        >>> from cronroute.stores import MemoryStore
        >>> handler = CronHandler(store=MemoryStore())
        >>> @handler.task()
        ... def report():
        ...     return 7
        >>> handler.sync.fire("report")["report"].result
        7
    """

    def __init__(self, handler: CronHandler[Env]) -> None:
        self._target = handler
        self.schedules = SyncSchedules(handler.schedules)

    history = _blocking(CronHandler[Env].history)
    latest_runs = _blocking(CronHandler[Env].latest_runs)
    health = _blocking(CronHandler[Env].health)
    pause = _blocking(CronHandler[Env].pause)
    resume = _blocking(CronHandler[Env].resume)
    cancel = _blocking(CronHandler[Env].cancel)
    forget = _blocking(CronHandler[Env].forget)
    plan_backfill = _blocking(CronHandler[Env].plan_backfill)
    fire = _blocking(CronHandler[Env].fire, runs_tasks=True)
    rerun = _blocking(CronHandler[Env].rerun, runs_tasks=True)
    backfill = _blocking(CronHandler[Env].backfill, runs_tasks=True)
