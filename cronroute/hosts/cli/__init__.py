"""The `cronroute` command. Each subcommand imports only what it needs."""

from __future__ import annotations

import time
from contextlib import ExitStack
from importlib import import_module

from cronroute import CronrouteError, LockHeld, StoreUnavailable
from cronroute.hosts.cli import output
from cronroute.hosts.cli.arguments import USE_A_STORE, read_arguments

TYPE_CHECKING = False  # importing `typing` would slow every command down
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import Any

    from cronroute import CronHandler

__all__ = ["main"]


def main(
    argv: Sequence[str] | None = None,
    *,
    handler: CronHandler[Any] | None = None,
    prog: str = "cronroute",
) -> int:
    """Run one of the `cronroute` commands. Call it from the main thread, as it handles signals.

    It prints results to `sys.stdout`, and messages and errors to `sys.stderr`.

    Args:
        argv: The words after `prog`. The default is the process's own. If they are given, the
            process's streams, signal handlers and logging are put back at the end.
        handler: The handler to work on, with its own store. The commands then take no APP,
            `--store` or `--namespace`.
        prog: What users type to get here, such as "manage.py cronroute", for help and errors.

    Returns:
        The exit code: 0 if all went well, 1 for a failure, and 2 for a mistake in the command.

    Example:
        >>> from cronroute import CronHandler, Task
        >>> main(["check"], handler=CronHandler({"backup": Task(print, "@daily")}))
        OK: 1 task.
        0
    """
    started = time.time()  # a slow import must not move a tick into the next minute
    output.set_up_stdout()
    with ExitStack() as undo:
        try:
            args = read_arguments(argv, prog, takes_app=handler is None)
            args.started, args.handler, args.undo = started, handler, undo
            module = import_module(f"{__name__}.{args.module}")
            command = getattr(module, f"{args.name}_command")
            if args.module not in USE_A_STORE:
                return int(command(args))
            from cronroute.hosts.cli.process import run_command

            return run_command(command, args)
        except SystemExit as request:  # argparse has printed the help
            if request.code != output.OK:
                raise
            return output.OK
        except CronrouteError as error:
            output.show_error(error)
            may_work_later = isinstance(error, StoreUnavailable | LockHeld)
            return output.FAILED if may_work_later else output.MISTAKE
        except KeyboardInterrupt:
            return 130
        finally:
            output.flush()
            if argv is None:  # the app's threads and exit hooks may still print, or get a signal
                undo.pop_all()
