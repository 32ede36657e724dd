"""Results go to stdout, and everything else to stderr."""

from __future__ import annotations

import io
import os
import sys

from cronroute.errors import UnroutedTick, ValidationError
from cronroute.hosts.cli.values import in_command_terms

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence
    from datetime import datetime
    from typing import TextIO

OK, FAILED, MISTAKE = 0, 1, 2

_reserved: TextIO | None = None


def prepare() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # what tasks print then keeps its place in a log
        sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")


def reserve_stdout() -> None:
    """From now on, what the app or its child processes print goes to stderr."""
    global _reserved
    _reserved = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace")
    os.dup2(2, 1)


def _write(stream: TextIO, text: str) -> None:
    try:
        stream.write(text)
        stream.flush()
    except BrokenPipeError:  # as under `| head`: the exit code still says how the command went
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def flush() -> None:
    _write(sys.stdout, "")
    _write(sys.stderr, "")


def plain(text: str) -> str:
    if text.isprintable():  # the usual case is spared the import
        return text
    from cronroute.core.report import one_line

    return one_line(text)


def show(*lines: str) -> None:
    _write(_reserved or sys.stdout, "".join(f"{plain(line)}\n" for line in lines))


def show_json(value: object, indent: int | None = 2) -> None:
    import json

    text = json.dumps(value, indent=indent, default=lambda moment: moment.isoformat())
    show(*text.split("\n"))


def show_table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """A column with nothing in it is left out."""
    columns = []
    for head, *cells in zip(heads, *rows, strict=True):
        if any(cells):
            texts = [head, *(plain(cell) or "-" for cell in cells)]
            widths = [_width(text) for text in texts]
            widest = max(widths)
            columns.append([t + " " * (widest - w) for t, w in zip(texts, widths, strict=True)])
    show(*("  ".join(row).rstrip() for row in zip(*columns, strict=True)))


def _width(text: str) -> int:
    from unicodedata import combining, east_asian_width

    return sum(0 if combining(c) else 2 if east_asian_width(c) in "WF" else 1 for c in text)


def note(text: str) -> None:
    _write(sys.stderr, f"cronroute: {plain(text)}\n")


def complain(error: Exception) -> None:
    for trace in getattr(error, "__notes__", ()):
        _write(sys.stderr, "".join(f"{plain(line)}\n" for line in trace.splitlines()))
    is_about_the_command = isinstance(error, ValidationError | UnroutedTick)
    note(in_command_terms(str(error)) if is_about_the_command else str(error))


def clock(moment: datetime | None, *, seconds: bool = False) -> str:
    if moment is None:
        return ""
    return f"{moment:%a %Y-%m-%d %H:%M{':%S' if seconds or moment.second else ''} %Z}"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"
