"""Turns exceptions into text and log records that hold no secret, and frees what they hold."""

import gc
import logging
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import TracebackType
from weakref import WeakSet

HIDDEN = "[hidden]"

_QUOTE = r"""\\?['"]"""
_SECRET_WORD = (
    r"(?:token|secret|passw(?:or)?d|passphrase|pwd|credential|signature"
    r"|(?<![a-z])(?:sig|auth|pass)|(?:api|access|secret|private|[_-])key|(?-i:(?<=[a-z])Key))"
    r"s?(?:[_-][a-z0-9]{1,20}){0,2}"
)
_VALUE = r"""b?'[^'\n]*'?|b?"[^"\n]*"?|(?!\[hidden\])[^\s&'"]*[^\s&'",;)}\]]"""

# Each pattern's first group is kept, and the rest of its match is hidden.
_PATTERNS = (
    # A URL's password. It may hold an unescaped "/" or "@", but ":8080/" is a port.
    r"(://[^\s:/@]{0,200}:)(?!\d{1,5}[/?#])\S{1,2000}(?=@)",
    # A token in place of a URL's user name.
    r"(://)[\w.~%-]{20,2000}(?=@)",
    rf"((?:authorization|cookie)(?:{_QUOTE}\s?[:=,]|\s?[:=])\s*(?:b?{_QUOTE})?)[^'\"\r\n]+",
    r"(\bbearer\s+)(?=[a-z]{0,200}[0-9._-])[\w.~+/=-]{8,}",
    rf"({_SECRET_WORD}(?:{_QUOTE})?\s?[:=]\s?)(?:{_VALUE})",
    # "key" alone is an everyday word, so only as a parameter or a quoted name.
    rf"((?<![a-z])key(?:=|{_QUOTE}:\s?))(?:{_VALUE})",
)

redactors: WeakSet[Callable[[str], str]] = WeakSet()
"""Each hides secrets that it knows by value, such as a token, for as long as it lives."""


def hide_secrets(text: str) -> str:
    """The text, without URL passwords, Authorization values and parameters named like secrets."""
    for redact in list(redactors):
        text = redact(text)
    for pattern in _PATTERNS:
        text = re.sub(pattern, rf"\1{HIDDEN}", text, flags=re.IGNORECASE)
    return text


LONGEST_REASON = 500
_LONGEST_SEARCHED = 5000  # a secret that begins within a reason ends within this


def explain(error: BaseException) -> str:
    """Such as "OSError: disk full". It is short, and safe to store or send."""
    text = type(error).__name__
    with suppress(Exception):  # its __str__ may be broken too
        text += f": {error}" if str(error) else ""
    return hide_secrets(text[:_LONGEST_SEARCHED])[:LONGEST_REASON]


def redacted_traceback(error: BaseException) -> str | None:
    """Its traceback with secrets hidden, or None if no message in its chain has any."""
    for each in _chain(error):
        with suppress(Exception):
            message = "\n".join([str(each), *getattr(each, "__notes__", ())])
            if hide_secrets(message) != message:
                return hide_secrets("".join(traceback.format_exception(error)).rstrip())
    return None


def drop_library_frames(error: BaseException) -> BaseException:
    """Leave only the user's frames in its traceback, if it has any."""
    frames, trace = [], error.__traceback__
    while trace:
        if not trace.tb_frame.f_globals.get("__name__", "").startswith("cronroute."):
            frames.append(trace)
        trace = trace.tb_next
    for each in reversed(frames):
        trace = TracebackType(trace, each.tb_frame, each.tb_lasti, each.tb_lineno)
    return error.with_traceback(trace or error.__traceback__)


def free_locals(error: BaseException) -> None:
    """Drop the local variables that a traceback keeps alive. It still prints the same."""
    for each in _chain(error):
        for frame, _ in traceback.walk_tb(each.__traceback__):
            # A frame is tracked once it has ended. Clearing any other would close its coroutine.
            if gc.is_tracked(frame):
                with suppress(RuntimeError):
                    frame.clear()
                    _ = frame.f_locals  # before Python 3.13, this empties a reporter's snapshot


def _chain(error: BaseException) -> Iterator[BaseException]:
    """The error, its causes, and the members of any groups among them."""
    seen: set[int] = set()
    pending: list[BaseException | None] = [error]
    while pending:
        if (each := pending.pop()) is not None and id(each) not in seen:
            seen.add(id(each))
            yield each
            pending += each.__cause__, each.__context__
            if isinstance(each, BaseExceptionGroup):
                pending += each.exceptions


def _redact_record(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    if error is not None and (text := redacted_traceback(error)):
        record.exc_info, record.exc_text = None, text
    return True


log = logging.getLogger("cronroute")
task_log = logging.getLogger("cronroute.task")
log.addFilter(_redact_record)
task_log.addFilter(_redact_record)
