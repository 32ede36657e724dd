"""The `cronroute` command. Each subcommand imports only what it needs."""

from __future__ import annotations

import time
from importlib import import_module

from cronroute.errors import CronrouteError, LockHeld, StoreUnavailable
from cronroute.hosts.cli import output
from cronroute.hosts.cli.arguments import read_arguments


def main(argv: list[str] | None = None) -> int:
    """Run a command, and return its exit code. It takes over the process's streams and signals.

    Args:
        argv: The words after `cronroute`. The default is the process's own.
    """
    started = time.time()  # a slow import must not move a tick into the next minute
    output.set_up_stdout()
    try:
        args = read_arguments(argv)
        args.started = started
        module, name = args.command
        code: int = getattr(import_module(f"{__name__}.{module}"), name)(args)
        return code
    except CronrouteError as error:
        output.show_error(error)
        may_work_later = isinstance(error, StoreUnavailable | LockHeld)
        return output.FAILED if may_work_later else output.MISTAKE
    except KeyboardInterrupt:
        return 130
    finally:
        output.flush()
