"""All that the commands print. Results go to stdout, and everything else to stderr."""

from __future__ import annotations

import io
import os
import sys
from contextlib import ExitStack, redirect_stdout
from itertools import zip_longest

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable
    from datetime import datetime
    from typing import TextIO

# A table's cells by their column's heading. A list is a cell of several lines.
Row = dict[str, str | list[str] | None]

OK, FAILED, MISTAKE = 0, 1, 2  # exit codes

_reserved: list[TextIO] = []  # the real stdout, while `sys.stdout` leads to stderr


def set_up_stdout() -> None:
    """Write each line at once, so that what tasks print keeps its place among the log lines."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")


def reserve_stdout(undo: ExitStack) -> None:
    """Keep stdout for results: until `undo`, what the app or its children print goes to stderr."""
    flush()
    results = sys.stdout
    if results is sys.__stdout__:
        copy = os.dup(1)
        results = os.fdopen(copy, "w", encoding=sys.stdout.encoding, errors="backslashreplace")
        undo.callback(results.close)
        undo.callback(os.dup2, copy, 1)
        os.dup2(2, 1)
    undo.enter_context(redirect_stdout(sys.stderr))
    _reserved.append(results)
    undo.callback(_reserved.pop)


def _write(stream: TextIO, *lines: str) -> None:
    try:
        stream.write("".join(f"{printable(line)}\n" for line in lines))
        stream.flush()
    except BrokenPipeError:  # as under `| head`: the exit code still says how the command went
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def flush() -> None:
    """Flush both streams, even if their reader has gone."""
    _write(sys.stdout)
    _write(sys.stderr)


def printable(text: str) -> str:
    """The text with its line breaks and terminal codes escaped."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def show(*lines: str) -> None:
    """Print lines of the command's result."""
    _write(_reserved[-1] if _reserved else sys.stdout, *lines)


def show_json(value: object, indent: int | None = 2) -> None:
    """Print a value as JSON, with datetimes in ISO 8601."""
    import json

    text = json.dumps(value, indent=indent, default=lambda moment: moment.isoformat())
    show(*text.split("\n"))


def show_table(rows: Iterable[Row]) -> None:
    """Print aligned columns. A column with nothing in it is left out."""
    rows = list(rows)
    heads = [head for head in rows[0] if any(row[head] for row in rows)]
    lines = [heads]
    for row in rows:
        cells = [row[head] or "-" for head in heads]
        texts = [[cell] if isinstance(cell, str) else cell for cell in cells]
        lines += (list(map(printable, line)) for line in zip_longest(*texts, fillvalue=""))
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    show(*("  ".join(map(_padded, line, widths)).rstrip() for line in lines))


def _padded(text: str, width: int) -> str:
    return text + " " * (width - _width(text))


def _width(text: str) -> int:
    """How many of a terminal's cells the text fills."""
    if text.isascii():
        return len(text)
    from unicodedata import combining, east_asian_width

    return sum(0 if combining(c) else 2 if east_asian_width(c) in "WF" else 1 for c in text)


def note(text: str) -> None:
    """Print a message that isn't part of the result, on stderr."""
    _write(sys.stderr, f"cronroute: {text}")


def show_error(error: Exception) -> None:
    """Print an error in one line, after any traceback that is attached to it as a note."""
    for trace in getattr(error, "__notes__", ()):
        _write(sys.stderr, *trace.splitlines())
    note(str(error))


def format_time(moment: datetime | None, *, seconds: bool = False) -> str:
    """Such as "Mon 2027-01-04 09:00 CET". Seconds show if there are any, or are asked for."""
    if moment is None:
        return ""
    return f"{moment:%a %Y-%m-%d %H:%M{':%S' if seconds or moment.second else ''} %Z}"


def counted(number: int, noun: str) -> str:
    """Such as "1 task" or "3 tasks"."""
    return f"{number} {noun}{'s' * (number != 1)}"
