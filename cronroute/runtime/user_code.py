"""Runs a user's sync function in a thread, with the caller's context variables."""

import contextvars
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from cronroute.runtime.django import call_with_connections
from cronroute.runtime.threads import Threads, run_into

Ending = tuple[Any, BaseException | None]
"""A result or an error. It is a value, since futures refuse some errors, such as StopIteration."""

task_threads = Threads()  # places limit these
side_threads = Threads(32)  # for reporters, which take no place

StartCall = Callable[[Callable[[], Any]], Future[Ending]]
thread_stand_in = contextvars.ContextVar[StartCall | None]("cronroute_threads", default=None)
"""If set, this starts the user's sync functions, and the pools above don't."""


def start_in_thread(threads: Threads, work: Callable[[], Any]) -> Future[Ending]:
    if start := thread_stand_in.get():
        return start(work)
    work = partial(call_with_connections, work)
    return threads.submit(contextvars.copy_context().run, _ending_of, work)


def start_through(call_soon: Callable[..., object], work: Callable[[], Any]) -> Future[Ending]:
    """For a stand-in. `call_soon` gets a function and its arguments, and sees that it is called."""
    job: Future[Ending] = Future()
    call_soon(run_into, job, partial(contextvars.copy_context().run, _ending_of, work))
    return job


def result_of(ending: Ending) -> Any:
    """What the finished work returned. Raises what it raised."""
    result, error = ending
    if error is not None:
        raise error
    return result


def _ending_of(work: Callable[[], Any]) -> Ending:
    try:
        return work(), None
    except BaseException as error:
        return None, error
