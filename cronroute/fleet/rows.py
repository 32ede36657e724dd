"""The stored format: each row's key and value. docs/format.md describes it."""

import json
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from cronroute.runtime.text import digest as digest
from cronroute.runtime.text import to_json as to_json
from cronroute.stores.protocol import Scan

FORMAT_KEY = "format/version"
FORMAT = "1"
TASKS = "tasks/"
NOBODY = "-"
NEVER = -(10**12)


class Status(StrEnum):
    """How a run went. A report holds only the first three."""

    SUCCEEDED = "succeeded"
    FAILED = "failed"
    SKIPPED = "skipped"
    RUNNING = "running"
    CANCELLED = "cancelled"
    LOST = "lost"
    MISSED = "missed"


def escape(name: str) -> str:
    return quote(name, safe="", errors="surrogatepass")


def unescape(text: str) -> str:
    return unquote(text, errors="surrogatepass")


def lease_key(escaped: str) -> str:
    return f"key:{escaped}/lease"


def session_key(owner: str) -> str:
    return f"session:{owner}/alive"


def slot(instant: float) -> str:
    """A record's name. Names sort by time."""
    return f"{int(instant):012d}"


def whole(folder: str, limit: int, *, descending: bool) -> Scan:
    return Scan(folder, folder[:-1] + "0", limit, descending)  # "0" follows "/"


class TaskRows(NamedTuple):
    """One task's keys. Those that end in a slash are folders."""

    name: str
    escaped: str
    listing: str
    head: str
    lease: str
    runs: str
    event_count: str
    events: str
    event_ids: str

    @classmethod
    def of(cls, name: str) -> "TaskRows":
        text = escape(name)
        return cls(
            name,
            text,
            TASKS + text,
            f"key:{text}/head",
            lease_key(text),
            f"runs:{text}/",
            f"key:{text}/events",
            f"events:{text}/",
            f"event-ids:{text}/",
        )


@dataclass(slots=True)
class Head:
    """What a task's records add up to. Whoever adds a record rewrites it."""

    seen: int  # every instant up to this one has a record, or is none of this schedule's business
    claimed: int  # the latest instant that a replica took
    floor: int  # the latest taken instant whose record has been dropped
    kept: int
    schedule: str  # a digest

    @classmethod
    def read(cls, text: str | None) -> "Head":
        if text is None:
            return cls(NEVER, NEVER, NEVER, 0, NOBODY)
        seen, claimed, floor, kept, schedule = text.split()
        return cls(int(seen), int(claimed), int(floor), int(kept), schedule)

    def __str__(self) -> str:
        return f"{self.seen} {self.claimed} {self.floor} {self.kept} {self.schedule}"


class Record(NamedTuple):
    """One task's outcome for one instant or event."""

    status: str
    owner: str  # the session that claimed it
    details_json: str = "{}"

    @classmethod
    def read(cls, text: str) -> "Record":
        return cls(*text.split(" ", 2))

    @property
    def details(self) -> dict[str, Any]:
        details: dict[str, Any] = json.loads(self.details_json)
        return details

    def __str__(self) -> str:
        return " ".join(self)
