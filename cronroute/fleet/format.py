"""The stored format: each row's key and value. docs/format.md describes it.

No other module takes a stored value apart, or puts one together.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from cronroute.runtime.text import to_json
from cronroute.stores.protocol import SESSION_PREFIX, Scan, Store

FORMAT_KEY = "format/version"
FORMAT = "1"

ACTIVE_TASKS = "tasks/"
IDLE_TASKS = "idle-tasks/"
IN_FLIGHT = "in-flight/"
RECHECK = "recheck/"
FAILED_TICKS = "failed-ticks/"
TASKS_WITH_SCHEDULES = "scheduled-tasks/"

SCHEDULE_KEEP = 20
LOOK, REMOVE = "1", "remove"  # what to do when a schedule's entry is due

NOBODY = "-"
NEVER = -(10**12)
ACTIVE = "active"


_is_plain = re.compile(r"[A-Za-z0-9_.~-]*").fullmatch  # most names are, and quote() is slow


def escape(name: str) -> str:
    return name if _is_plain(name) else quote(name, safe="", errors="surrogatepass")


def unescape(text: str) -> str:
    return unquote(text, errors="surrogatepass")


def whole_folder(folder: str, limit: int, *, descending: bool = False, start: str = "") -> Scan:
    return Scan(folder + start, folder[:-1] + "0", limit, descending)  # "0" follows "/"


def name_in_folder(key: str) -> str:
    return key.partition("/")[2]


# Records are named by time, so that they sort by it.


@lru_cache(16)  # a burst has thousands of records for one instant
def instant_name(instant: float) -> str:
    return f"{int(instant):012d}"


def event_name(at: float, unique: str) -> str:
    return f"{at:019.6f}{unique[:8]}"


def rerun_name(instant: float, now: float, unique: str) -> str:
    return event_name(instant, "") + f"{int(now * 1e6):017d}{unique[:4]}"


def time_of(name: str) -> float:
    return float(name[:19])


def session_key(owner: str) -> str:
    return f"{SESSION_PREFIX}{owner}/alive"


def lease_key(escaped: str) -> str:
    return f"key:{escaped}/lease"


def waiter_key(lease: str) -> str:
    return lease.partition("/")[0] + "/waiter"


class ScheduleRows:
    """One stored schedule's keys."""

    __slots__ = ("_id", "_task", "definition", "escaped", "id", "task")

    def __init__(self, task: str, id: str) -> None:
        self.task, self.id = task, id
        self._task, self._id = escape(task), escape(id)
        self.escaped = f"{self._task}#{self._id}"
        self.definition = f"schedules:{self._task}/{self._id}"

    def due(self, at: float) -> str:
        """Its entry in the task's index: look at this schedule at that time."""
        return f"due:{self._task}/{instant_name(at)}!{self._id}"

    def leapt(self, at: float) -> str:
        """Says that it skipped ahead at that time, which a wrong clock may have caused."""
        return f"leapt:{self._task}/{instant_name(at)}!{self._id}"

    @property
    def failing(self) -> str:
        return f"failing:{self._task}/{self._id}"


def schedule_folder(kind: str, task: str) -> str:
    """`kind` is "schedules", "due", "leapt" or "failing"."""
    return f"{kind}:{escape(task)}/"


def read_entry_key(key: str) -> tuple[int, str]:
    """The time and the schedule's id, from a key in a "due" or "leapt" folder."""
    at, _, id = name_in_folder(key).partition("!")
    return int(at), unescape(id)


# Many schedules have the same text.
_read_schedule = lru_cache(1024)(unescape)
_write_schedule = lru_cache(1024)(partial(quote, safe="*/,:="))


class Definition(NamedTuple):
    """A stored schedule, as it was put."""

    schedule: str  # with its zone, and with any H picked
    since: int  # only instants after this one count
    payload_json: str

    @classmethod
    def read(cls, row: str) -> Definition:
        since, schedule, payload = row.split(" ", 2)
        return cls(_read_schedule(schedule), int(since), payload)

    def __str__(self) -> str:
        return f"{self.since} {_write_schedule(self.schedule)} {self.payload_json}"


class TaskRows:
    """The keys of one task, or of one task for one stored schedule. A folder's ends in a slash."""

    __slots__ = ("escaped", "head", "lease", "name", "runs", "schedule", "state")

    def __init__(self, name: str, schedule: ScheduleRows | None = None) -> None:
        self.name = name
        self.schedule = schedule
        if schedule is None:
            text = escape(name)
        else:
            text = schedule.escaped + ("" if name == schedule.task else f"#{escape(name)}")
        self.escaped = text
        self.head = f"key:{text}/head"
        self.state = f"key:{text}/state"
        self.lease = lease_key(text)
        self.runs = f"runs:{text}/"

    @classmethod
    def of_record(cls, key: str) -> TaskRows:
        names = [unescape(each) for each in key.partition("/")[0].partition(":")[2].split("#")]
        if len(names) == 1:
            return cls(names[0])
        return cls(names[2] if names[2:] else names[0], ScheduleRows(names[0], names[1]))

    def keep(self, store: Store) -> int:
        """How many records it keeps in each folder."""
        return store.keep if self.schedule is None else min(store.keep, SCHEDULE_KEEP)

    @property
    def folder(self) -> str:
        """That of its head, state, lease and counts."""
        return f"key:{self.escaped}/"

    @property
    def backfill_lease(self) -> str:
        return f"key:{self.escaped}/backfill"

    @property
    def events(self) -> str:
        return f"events:{self.escaped}/"

    @property
    def reruns(self) -> str:
        return f"reruns:{self.escaped}/"

    @property
    def record_folders(self) -> tuple[str, str, str]:
        return self.runs, self.events, self.reruns

    @property
    def event_count(self) -> str:
        return f"key:{self.escaped}/events"

    @property
    def event_ids(self) -> str:
        return f"event-ids:{self.escaped}/"

    @property
    def old_events(self) -> str:
        return f"old-events:{self.escaped}/"

    @property
    def recheck(self) -> str:
        return RECHECK + self.escaped

    def listing(self, where: str) -> str:
        """Its row among the active tasks, or among the idle ones by its latest record's name."""
        if where == ACTIVE:
            return ACTIVE_TASKS + self.escaped
        return f"{IDLE_TASKS}{where}!{self.escaped}"


def read_idle_listing(key: str) -> tuple[str, str]:
    """The name of the task's latest record, and the task's own, escaped."""
    name, _, escaped = name_in_folder(key).partition("!")
    return name, escaped


class Head(NamedTuple):
    """How far a task's instants have got. Whoever adds a record of an instant rewrites it."""

    seen: int = NEVER  # catch-up looks for missed instants after this one
    claimed: int = NEVER  # the latest instant that a replica took
    floor: int = NEVER  # the latest taken instant whose record has been dropped
    kept: int = 0
    schedule: str = NOBODY  # a digest


# Tasks that share a schedule mostly have the same head and state, so these four are cached.
@lru_cache(256)
def read_head(row: str | None) -> Head:
    if row is None:
        return Head()
    seen, claimed, floor, kept, schedule = row.split()
    return Head(int(seen), int(claimed), int(floor), int(kept), schedule)


@lru_cache(256)
def write_head(seen: int, claimed: int, floor: int, kept: int, schedule: str) -> str:
    return f"{seen} {claimed} {floor} {kept} {schedule}"


class Tally(NamedTuple):
    """Missed instants that haven't been announced, as one of them may yet be caught up."""

    first: int
    last: int
    total: int


class Bookmark(NamedTuple):
    """Where a task stood before time leapt to `until`. No instant between the two has run."""

    seen: int
    claimed: int
    until: int
    succeeded: int | None = None
    records_ahead: int | None = None  # counted when time comes back to it
    counted_up_to: int | None = None  # the head's `seen` then


class Pause(NamedTuple):
    since: float
    reason: str | None


class State(NamedTuple):
    """The rest of what a store knows of a task. The row is JSON, without the default values."""

    born: int | None = None  # when its first schedule was first seen
    since: int | None = None  # when its schedule last changed, or it was resumed
    listing: str | None = None
    succeeded: int | None = None
    missed: Tally | None = None
    bookmarks: tuple[Bookmark, ...] = ()
    paused: Pause | None = None
    paused_upstream: tuple[str, ...] = ()
    trim_from: str = ""  # events before this one were still running when last looked at
    reruns: int = 0
    resumed: int | None = None
    noticed: tuple[str, int] | None = None  # when health() first saw a schedule that nobody serves
    due: int | None = None  # a stored schedule's entry in the index
    revision: str = ""  # new whenever that schedule's definition changes
    followers: tuple[str, ...] = ()  # the tasks that have run after that schedule
    ran: tuple[int, ...] = ()  # instants that ran for a deleted schedule with the same id


_FROM_LIST: dict[str, Callable[[list[Any]], object]] = {
    "missed": Tally._make,
    "paused": Pause._make,
    "bookmarks": lambda members: tuple(Bookmark(*each) for each in members),
}


@lru_cache(256)
def read_state(row: str | None) -> State:
    members: dict[str, Any] = {}
    for name, value in json.loads(row or "{}").items():
        if name in State._field_defaults:
            members[name] = _FROM_LIST.get(name, tuple)(value) if type(value) is list else value
    return State(**members)


@lru_cache(256)
def write_state(state: State) -> str:
    members = zip(State._field_defaults.items(), state, strict=True)
    return to_json({name: value for (name, default), value in members if value != default})


# What a claimed group that hasn't started is waiting for. Any replica may take over the first kind.
FOR_PLACE, FOR_DELAY = "place", "delay"
_QUEUED = '{"queued":"'


class Record(NamedTuple):
    """One task's outcome for one instant or event."""

    status: str
    owner: str  # the session that claimed it
    details_json: str = "{}"

    @classmethod
    def read(cls, text: str) -> Record:
        return cls(*text.split(" ", 2))

    @property
    def details(self) -> dict[str, Any]:
        details: dict[str, Any] = json.loads(self.details_json)
        return details

    @property
    def queued(self) -> str | None:
        """FOR_PLACE or FOR_DELAY, if no task of its group has started."""
        return self.details["queued"] if self.details_json.startswith(_QUEUED) else None

    @property
    def standing(self) -> str:
        """Its status, unless the instant has been rerun since. Then, how that went."""
        if '"rerun":' in self.details_json:
            return str(self.details.get("rerun", self.status))
        return self.status

    @property
    def is_placeholder(self) -> bool:
        """Whether it only keeps a late tick from running an instant that has been rerun."""
        return self.status == "skipped" and "placeholder" in self.details

    def amended(self, **members: Any) -> Record:
        """With these members set, or removed if they are None."""
        details = {k: value for k, value in (self.details | members).items() if value is not None}
        return self._replace(details_json=to_json(details))

    def __str__(self) -> str:
        return " ".join(self)


class RecordWriter:
    """Writes the records of one occurrence. It joins text by hand, as a tick may have thousands."""

    __slots__ = ("_shared", "_started")

    def __init__(self, trace_id: str, claimed_at: float, **details: str) -> None:
        self._shared = f'"trace":{to_json(trace_id)},"claimed":{claimed_at:.3f}'
        if details:
            self._shared += "," + to_json(details)[1:-1]
        self._started = "", 0.0, ""

    def queued(self, owner: str, waiting_for: str) -> str:
        return f'running {owner} {_QUEUED}{waiting_for}",{self._shared}}}'

    def claimed(self, owner: str) -> str:
        return f"running {owner} {{{self._shared}}}"

    def started(self, owner: str, now: float) -> str:
        """To the millisecond, so that thousands share one text. The record of its end is exact."""
        if self._started[0] != owner or not 0 <= now - self._started[1] < 0.001:
            self._started = owner, now, f'running {owner} {{{self._shared},"started":{now:.6f}}}'
        return self._started[2]

    def ended(
        self,
        status: str,
        owner: str,
        timing: tuple[float, float, int] | None,
        reason: str | None,
        result: str,
    ) -> str:
        """`timing` is its start, duration and attempts. `result` comes from `result_members`."""
        members = self._shared
        if timing:
            members += ',"started":%.6f,"duration":%.6f,"attempts":%d' % timing  # noqa: UP031
        if reason:
            members += f',"reason":{to_json(reason)}'
        return f"{status} {owner} {{{members}{result}}}"


def result_members(result: object, longest: int, is_temporary: bool) -> str:
    """What a record says of a result. It is kept only if its JSON is short and reads back equal."""
    if result is None:
        return ""
    text = ""
    try:
        encoder = json.JSONEncoder(separators=(",", ":"), allow_nan=False)
        for piece in encoder.iterencode(result) if longest else ():
            text += piece
            if len(text) > longest:
                break
        if 0 < len(text) <= longest and json.loads(text) == result:
            return f',"result":{text}' + ',"temporary":true' * is_temporary
    except Exception:  # encoding or comparing may run any code
        pass
    return ',"unrecorded":true'


def read_lease(row: str | None) -> tuple[int, str, str]:
    """Its token, session and holder's label. The last two are empty once the key is free."""
    if row is None:
        return 0, "", ""
    token, _, holder = row.partition(" ")
    owner, _, label = holder.partition(" ")
    return int(token), owner, label


def write_lease(token: int, owner: str = "", label: str = "") -> str:
    return f"{token} {owner} {label}" if owner else str(token)


class News(NamedTuple):
    """A run that must be announced."""

    key: str
    record: str
    total: int = 1


def in_flight_key(owner: str, tag: object) -> str:
    return f"{IN_FLIGHT}{owner}.{tag}"


def owner_of_in_flight(key: str) -> str:
    return name_in_folder(key).partition(".")[0]


def write_in_flight(runs: list[str], news: list[News]) -> str:
    return to_json({"runs": runs, "news": news})


def read_in_flight(row: str) -> tuple[list[str], list[News]]:
    """The keys of a session's running records, and what it has yet to announce."""
    members = json.loads(row)
    return members["runs"], [News(*each) for each in members["news"]]


def write_failed_tick(failures: list[tuple[str, float, str]]) -> str:
    return to_json(failures)


def read_failed_tick(row: str) -> list[tuple[str, float, str]]:
    """The task, instant and reason of each run that a tick caught up, and that failed."""
    return [(task, instant, reason) for task, instant, reason in json.loads(row)]
