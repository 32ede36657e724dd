"""Logging for the commands that run tasks. An app that has set up its own keeps it."""

import logging
import time

from cronroute.errors import StoreUnavailable
from cronroute.hosts.cli import output
from cronroute.hosts.cli.runs import as_data


class _Lines(logging.Formatter):
    """One line for each record, and any traceback indented, so no text can pose as a record."""

    def format(self, record: logging.LogRecord) -> str:
        at = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(record.created))
        lines = [f"{at} {record.levelname} {record.getMessage()}"]
        if record.exc_info and not isinstance(record.exc_info[1], StoreUnavailable):
            trace = self.formatException(record.exc_info).rstrip()
            lines += (f"    {line}" for line in trace.split("\n"))
        return "\n".join(map(output.plain, lines))


class _JsonRuns(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.name == "cronroute" and (run := getattr(record, "run", None)):
            output.show_json(as_data(run), indent=None)


def set_up_logging(*, quiet: bool, each_run: bool, as_json: bool = False) -> None:
    library = logging.getLogger("cronroute")
    if not library.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(_Lines())
        logging.getLogger().addHandler(handler)
    # Without `each_run`, a table at the end takes the place of the line for each run.
    names = ["cronroute"] if each_run else ["cronroute.task", "cronroute.cli"]
    for logger in map(logging.getLogger, names):
        if not quiet and not logger.level and not logger.isEnabledFor(logging.INFO):
            logger.setLevel(logging.INFO)
    if as_json:
        library.addHandler(_JsonRuns())
