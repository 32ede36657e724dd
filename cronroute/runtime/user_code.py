"""Runs a user's sync function in a thread, with the caller's context variables."""

import contextvars
from collections.abc import Callable
from typing import Any

from cronroute.runtime.django import call_with_connections
from cronroute.runtime.thread_call import ThreadCall
from cronroute.runtime.threads import Threads

Ending = tuple[Any, BaseException | None]
"""A result or an error. It is a value, since futures refuse some errors, such as StopIteration."""

task_threads = Threads()  # places limit these
side_threads = Threads(32)  # for reporters, which take no place


def start_in_thread(threads: Threads, work: Callable[[], Any]) -> ThreadCall[Ending]:
    return threads.submit(contextvars.copy_context().run, _ending_of, work)


def result_of(ending: Ending) -> Any:
    """What the finished work returned. Raises what it raised."""
    result, error = ending
    if error is not None:
        raise error
    return result


def _ending_of(work: Callable[[], Any]) -> Ending:
    try:
        return call_with_connections(work), None
    except BaseException as error:
        return None, error
