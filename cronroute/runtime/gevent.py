"""What differs once gevent has turned threads into greenlets. Nothing here loads gevent.

Every greenlet of a thread sees an event loop that runs in one of them, and then Django's ORM and
`asyncio.run` refuse to work. So the event loop gets a real thread, and the app's code stays off it.
"""

import asyncio
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from queue import SimpleQueue


def is_patched() -> bool:
    monkey = sys.modules.get("gevent.monkey")
    return bool(monkey and monkey.is_module_patched("threading"))


def start_loop_in_real_thread() -> asyncio.AbstractEventLoop:
    original = sys.modules["gevent.monkey"].get_original
    made: SimpleQueue[asyncio.AbstractEventLoop] = original("queue", "SimpleQueue")()

    def run() -> None:
        made.put(loop := asyncio.new_event_loop())  # it works only in the thread that makes it
        loop.run_forever()

    original("_thread", "start_new_thread")(run, ())
    return made.get()


def greenlet_starter() -> Callable[..., object]:
    """A function that starts a greenlet in this thread, whichever thread calls it."""
    gevent = sys.modules["gevent"]
    return partial(gevent.get_hub().loop.run_callback_threadsafe, gevent.spawn)


class CrossThreadEvent:
    """An event that this greenlet waits for, and that any real thread may set."""

    def __init__(self) -> None:
        self._loop = sys.modules["gevent"].get_hub().loop
        self._event = import_module("gevent.event").Event()

    def set(self) -> None:
        self._loop.run_callback_threadsafe(self._event.set)

    def wait(self) -> None:
        with self._loop.async_() as watcher:
            watcher.start(lambda: None)  # with no watcher, gevent would take this for a deadlock
            try:
                self._event.wait()
            finally:
                watcher.stop()
