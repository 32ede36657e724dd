"""What surrounds a command: importing the app, the event loop, signals and logging."""

import asyncio
import logging
import os
import signal
import threading
import time
from argparse import Namespace
from collections.abc import Callable, Coroutine
from contextlib import ExitStack
from functools import partial
from queue import SimpleQueue
from typing import Any

from cronroute import StoreUnavailable
from cronroute.hosts.cli import output
from cronroute.hosts.cli.loading import App, load_app
from cronroute.runtime.process import run_exit_hooks, wait_for_late_runs
from cronroute.runtime.tasks import call_on
from cronroute.runtime.threads import Threads

AppCommand = Callable[[App, Namespace], Coroutine[Any, Any, int]]
Command = Callable[[Namespace], int]

SIGNALS = signal.SIGINT, signal.SIGTERM
# Seconds in which a repeat is the same signal: `timeout` and other wrappers send it twice.
DUPLICATE_SIGNAL_WINDOW = 0.1
# Seconds to record the cancelled runs and free their locks, after a second signal.
FORCED_EXIT_DELAY = 0.5

log = logging.getLogger("cronroute.cli")


def runs_no_tasks(command: AppCommand) -> Command:
    """Decorates a command that only reads or steers the store."""

    def run(args: Namespace) -> int:
        output.reserve_stdout(args.undo)
        return asyncio.run(command(load_app(args), args))

    return run


def runs_tasks(command: AppCommand) -> Command:
    """Decorates a command that ends by itself. A signal cancels it, and makes it fail."""

    async def run_and_wait(app: App, args: Namespace) -> int:
        code = await command(app, args)
        # Exiting would kill the thread of a task that timed out, with no `finally` and no record.
        # A daemon thread does the waiting, so that a signal can cut it short.
        await Threads().run(wait_for_late_runs, args.grace)
        return code

    return partial(_run_with_tasks, run_and_wait, is_server=False)


def serves(command: AppCommand) -> Command:
    """Decorates a command that goes on until a signal comes, and then exits with 0."""
    return partial(_run_with_tasks, command, is_server=True)


def _run_with_tasks(command: AppCommand, args: Namespace, *, is_server: bool) -> int:
    def code_for(number: int) -> int:
        return output.OK if is_server else 128 + number

    # With no handler, a container's first process would ignore SIGTERM while it imports the app.
    for number in SIGNALS:
        previous = signal.signal(number, lambda number, _: os._exit(code_for(number)))
        args.undo.callback(signal.signal, number, previous)
    if args.json:
        output.reserve_stdout(args.undo)
    app = load_app(args)
    app.handler.validate()
    _set_up_logging(args.undo, quiet=args.quiet, each_run=is_server)
    waiting = "waiting for the cancelled tasks to end"
    if is_server:
        waiting = f"giving running tasks {args.grace:g} s to finish"
    return _run_until_signal(command(app, args), waiting, code_for)


def _run_until_signal(
    work: Coroutine[Any, Any, int], waiting: str, code_for: Callable[[int], int]
) -> int:
    """Run `work` on a new event loop. The first signal cancels it, and a second ends the process.

    Args:
        work: The command's coroutine, which returns the exit code.
        waiting: What to log while it winds down.
        code_for: Gives the exit code after one signal, from the signal's number.
    """
    received: SimpleQueue[int] = SimpleQueue()
    exit_code = output.OK

    # This runs in a thread, since a task may be blocking the event loop.
    def watch(task: asyncio.Task[Any]) -> None:
        nonlocal exit_code
        exit_code = code_for(received.get())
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
        return await work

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


def _set_up_logging(undo: ExitStack, *, quiet: bool, each_run: bool) -> None:
    """Log to stderr, unless the app has handlers of its own.

    Args:
        undo: Puts the logging back as it was.
        quiet: Whether to leave out all but warnings and errors.
        each_run: Whether to log runs that went well. Without it, a table at the end shows them.
    """
    if not logging.getLogger("cronroute").hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(_LineFormatter())
        logging.root.addHandler(handler)
        undo.callback(logging.root.removeHandler, handler)
    # These exist before the app is imported, so its dictConfig() disables them by default.
    for name in ("cronroute", "cronroute.task", "cronroute.cli"):
        logging.getLogger(name).disabled = False
    names = ["cronroute"] if each_run else ["cronroute.task", "cronroute.cli"]
    for logger in map(logging.getLogger, names):
        if not quiet and not logger.level and not logger.isEnabledFor(logging.INFO):
            logger.setLevel(logging.INFO)
            undo.callback(logger.setLevel, logging.NOTSET)
