"""What surrounds a command: importing the app, the event loop, signals and logging."""

import asyncio
import logging
import os
import signal
import threading
import time
from argparse import Namespace
from collections.abc import Callable, Coroutine
from queue import SimpleQueue
from typing import Any

from cronroute import StoreUnavailable
from cronroute.hosts.cli import output
from cronroute.hosts.cli.loading import App, load_app
from cronroute.runtime.process import run_exit_hooks, wait_for_late_runs
from cronroute.runtime.tasks import call_on
from cronroute.runtime.threads import Threads

AppCommand = Callable[[App, Namespace], Coroutine[Any, Any, int]]

SERVERS = ("run", "web")  # the commands that go on until a signal comes
SIGNALS = signal.SIGINT, signal.SIGTERM
# Seconds in which a repeat is the same signal: `timeout` and other wrappers send it twice.
DUPLICATE_SIGNAL_WINDOW = 0.1
# Seconds to record the cancelled runs and free their locks, after a second signal.
FORCED_EXIT_DELAY = 0.5

log = logging.getLogger("cronroute.cli")


def run_command(command: AppCommand, args: Namespace) -> int:
    """Import the app, and run a command that uses its store on a new event loop."""
    if args.module != "running":
        output.reserve_stdout(args.undo)
        return asyncio.run(command(load_app(args), args))
    # With no handler, a container's first process would ignore SIGTERM while it imports the app.
    for number in SIGNALS:
        previous = signal.signal(number, lambda number, _: os._exit(_code_after(number, args)))
        args.undo.callback(signal.signal, number, previous)
    if args.json:
        output.reserve_stdout(args.undo)
    app = load_app(args)
    app.handler.validate()
    _set_up_logging(args)
    return _run_until_signal(command, app, args)


def _code_after(signal_number: int, args: Namespace) -> int:
    """One signal is how a server should end. It makes any other command fail."""
    return output.OK if args.name in SERVERS else 128 + signal_number


def _run_until_signal(command: AppCommand, app: App, args: Namespace) -> int:
    """The first signal cancels the command, and a second ends the process."""
    waiting = "waiting for the cancelled tasks to end"
    if args.name in SERVERS:
        waiting = f"giving running tasks {args.grace:g} s to finish"
    received: SimpleQueue[int] = SimpleQueue()
    exit_code = output.OK

    # This runs in a thread, since a task may be blocking the event loop.
    def watch(task: asyncio.Task[Any]) -> None:
        nonlocal exit_code
        exit_code = _code_after(received.get(), args)
        call_on(task.get_loop(), task.cancel)
        time.sleep(DUPLICATE_SIGNAL_WINDOW)
        while not received.empty():
            received.get()
        log.info("%s; a second signal stops at once", waiting)
        exit_code = 128 + received.get()
        call_on(task.get_loop(), task.cancel)
        # These let go of the leases, even if a task is blocking the event loop.
        (hooks := threading.Thread(target=run_exit_hooks, daemon=True)).start()
        time.sleep(FORCED_EXIT_DELAY)
        hooks.join(FORCED_EXIT_DELAY)
        os._exit(exit_code)

    async def watched() -> int:
        for number in SIGNALS:
            signal.signal(number, lambda number, _: received.put(number))
        threading.Thread(target=watch, args=[asyncio.current_task()], daemon=True).start()
        code = await command(app, args)
        if args.name not in SERVERS:
            # Exiting would kill a timed-out task's thread, with no `finally` and no record.
            # A daemon thread does the waiting, so that a signal can cut it short.
            await Threads().run(wait_for_late_runs, args.grace)
        return code

    try:
        return asyncio.run(watched())
    except asyncio.CancelledError:
        log.info("stopped")
        return exit_code


class _LineFormatter(logging.Formatter):
    """One line for each record, and any traceback indented, so no text can pose as a record."""

    def format(self, record: logging.LogRecord) -> str:
        at = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(record.created))
        lines = [f"{at} {record.levelname} {record.getMessage()}"]
        trace = record.exc_text or ""  # the library puts a traceback here to hide its secrets
        if record.exc_info and not isinstance(record.exc_info[1], StoreUnavailable):
            trace = self.formatException(record.exc_info)
        lines += (f"    {line}" for line in trace.splitlines())
        return "\n".join(map(output.printable, lines))


def _set_up_logging(args: Namespace) -> None:
    """Log to stderr, unless the app has handlers of its own."""
    if not logging.getLogger("cronroute").hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(_LineFormatter())
        logging.root.addHandler(handler)
        args.undo.callback(logging.root.removeHandler, handler)
    # These exist before the app is imported, so its dictConfig() disables them by default.
    for name in ("cronroute", "cronroute.task", "cronroute.cli"):
        logging.getLogger(name).disabled = False
    # Only a server logs the runs that went well. The others show them in a table at the end.
    names = ["cronroute"] if args.name in SERVERS else ["cronroute.task", "cronroute.cli"]
    for logger in map(logging.getLogger, names):
        if not args.quiet and not logger.level and not logger.isEnabledFor(logging.INFO):
            logger.setLevel(logging.INFO)
            args.undo.callback(logger.setLevel, logging.NOTSET)
