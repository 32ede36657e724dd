"""The stored format: each row's key and value. docs/internals/format.md describes it.

A head is a `Cursor`. No other module takes a stored value apart, or puts one together.
"""

from __future__ import annotations

import json
import re
from functools import lru_cache, partial
from json.encoder import encode_basestring_ascii as _quoted
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from cronroute.core.report import this_replica
from cronroute.runtime.clock import clock
from cronroute.runtime.text import to_json
from cronroute.stores.protocol import SESSION_PREFIX, Scan, Store

FORMAT_KEY = "format/version"
FORMAT = "1"

TASKS = "tasks/"
IDLE_TASKS = "idle-tasks/"  # only read: release 0.2 listed some tasks here
IN_FLIGHT = "in-flight/"
RECHECK = "recheck/"
TASKS_WITH_SCHEDULES = "scheduled-tasks/"
PENDING = "pending/"
PROGRESS_KEY = "store/progress"

SCHEDULE_KEEP = 20
LOOK, REMOVE = "1", "remove"  # what to do when a schedule's entry is due
WHOLE = 1_000_000  # as the limit of a scan that wants every row

NOBODY = "-"
NEVER = -(10**12)
FOREVER = 2**37
LISTED = "active"


_is_plain = re.compile(r"[A-Za-z0-9_.~-]*").fullmatch  # most names are, and quote() is slow


def escape(name: str) -> str:
    return name if _is_plain(name) else quote(name, safe="", errors="surrogatepass")


def unescape(text: str) -> str:
    return unquote(text, errors="surrogatepass")


def whole_folder(
    folder: str, limit: int = WHOLE, *, descending: bool = False, start: str = ""
) -> Scan:
    return Scan(folder + start, folder[:-1] + "0", limit, descending)  # "0" follows "/"


def starting_with(prefix: str, limit: int = WHOLE) -> Scan:
    return Scan(prefix, prefix[:-1] + chr(ord(prefix[-1]) + 1), limit, False)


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


def cancel_key(owner: str) -> str:
    """Its row lists the keys of the session's records whose runs are asked to stop."""
    return f"{SESSION_PREFIX}{owner}/cancel"


def in_flight_key(owner: str, tag: object) -> str:
    return f"{IN_FLIGHT}{owner}.{tag}"


def owner_of_in_flight(key: str) -> str:
    return name_in_folder(key).partition(".")[0]


def lease_key(escaped: str) -> str:
    return f"key:{escaped}/lease"


def waiter_key(lease: str) -> str:
    return lease.partition("/")[0] + "/waiter"


class _Key:
    """In a class of rows: a key that is made from the instance's attributes when it is needed."""

    def __init__(self, pattern: str) -> None:
        self._fill = pattern.format

    def __get__(self, rows: object, owner: object = None) -> str:
        return self._fill(rows)


class ScheduleRows:
    """One stored schedule's keys."""

    __slots__ = ("_id", "_task", "definition", "escaped", "id", "task")

    bounds = _Key("key:{.escaped}/bounds")
    failing = _Key("failing:{0._task}/{0._id}")
    pending = _Key("pending/{0._task}!{0._id}!")  # how the keys of its unapplied changes begin

    def __init__(self, task: str, id: str) -> None:
        self.task, self.id = task, id
        self._task, self._id = escape(task), escape(id)
        self.escaped = f"{self._task}#{self._id}"
        self.definition = f"schedules:{self._task}/{self._id}"

    @classmethod
    def of_pending(cls, key: str) -> ScheduleRows:
        return cls(*map(unescape, name_in_folder(key).split("!")[:2]))

    def due(self, at: float) -> str:
        """Its entry in the task's index: look at this schedule at that time."""
        return f"due:{self._task}/{instant_name(at)}!{self._id}"

    def waiting(self, at: float) -> str:
        """Its entry in the task's queue for a key that all its schedules share."""
        return f"waiting:{self._task}/{instant_name(at)}!{self._id}"


def read_entry_key(key: str) -> tuple[int, str]:
    """The time and the schedule's id, from a key in a "due" or "waiting" folder."""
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


class Bounds(NamedTuple):
    """A stored schedule's `starts` and `ends`."""

    starts: int | None = None
    ends: int | None = None

    @classmethod
    def read(cls, row: str | None, definition: Definition) -> Bounds:
        """The row names its definition's `since`, as release 0.2 can replace that alone."""
        since, *bounds = json.loads(row) if row else [None]
        return cls(*bounds) if since == definition.since else NO_BOUNDS

    def span(self, since: int) -> tuple[int, int]:
        """The first and last second that count, for a definition with this `since`."""
        first = since + 1 if self.starts is None else max(since + 1, self.starts)
        return first, FOREVER if self.ends is None else self.ends - 1

    def row(self, definition: Definition) -> str | None:
        return None if self == NO_BOUNDS else to_json([definition.since, *self])


NO_BOUNDS = Bounds()


def write_pending(definition: Definition | None, bounds: Bounds = NO_BOUNDS) -> str:
    """A `put`, or with no definition a `delete`."""
    return to_json({"put": str(definition), "bounds": bounds} if definition else {})


def read_pending(row: str) -> tuple[Definition, Bounds] | None:
    members = json.loads(row)
    return (Definition.read(members["put"]), Bounds(*members["bounds"])) if members else None


class IndexCheck(NamedTuple):
    """How far a task's index can be trusted. It is the value of its row in `scheduled-tasks/`."""

    rules: str = ""  # a digest of the zone rules of all who wrote to it since its last check began
    unchecked: str | None = None  # while a check goes on, the next id, escaped
    leapt: int | None = None  # when a schedule last skipped ahead, which a wrong clock may cause

    @classmethod
    def read(cls, row: str | None) -> IndexCheck:
        return cls() if row in (None, "1") else cls(*json.loads(row or "")[:3])

    def __str__(self) -> str:
        return to_json(self)


class Progress(NamedTuple):
    """A count that serving replicas raise. If it falls, the store has lost data."""

    writes: int = 0
    written_at: int = NEVER
    lost: tuple[int, int] | None = None  # the stretch of time whose records are gone

    @classmethod
    def read(cls, row: str | None) -> Progress:
        writes, written_at, lost = json.loads(row)[:3] if row else cls()
        return cls(writes, written_at, lost and tuple(lost))

    def __str__(self) -> str:
        return to_json(self)


class TaskRows:
    """The keys of one task, or of one task for one stored schedule. A folder's ends in a slash."""

    __slots__ = ("escaped", "head", "lease", "name", "runs", "schedule", "state")

    folder = _Key("key:{.escaped}/")  # that of its head, state, lease and counts
    description = _Key("key:{.escaped}/schedule")  # the text that the head's digest stands for
    backfill_lease = _Key("key:{.escaped}/backfill")
    reruns = _Key("reruns:{.escaped}/")
    events = _Key("events:{.escaped}/")
    event_count = _Key("key:{.escaped}/events")
    event_ids = _Key("event-ids:{.escaped}/")
    old_events = _Key("old-events:{.escaped}/")
    recheck = _Key("recheck/{.escaped}")

    # Where a task's stored schedules are listed.
    registration = _Key("scheduled-tasks/{.escaped}")  # it holds an IndexCheck
    schedules = _Key("schedules:{.escaped}/")
    index = _Key("due:{.escaped}/")
    queue = _Key("waiting:{.escaped}/")
    failing = _Key("failing:{.escaped}/")
    pending = _Key("pending/{.escaped}!")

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

    @property
    def schedule_id(self) -> str | None:
        return self.schedule.id if self.schedule else None

    def keep(self, store: Store) -> int:
        """How many records it keeps in each folder."""
        return store.keep if self.schedule is None else min(store.keep, SCHEDULE_KEEP)

    def run(self, instant: float) -> str:
        return self.runs + instant_name(instant)

    @property
    def record_folders(self) -> tuple[str, str, str]:
        return self.runs, self.events, self.reruns

    def listing(self, where: str = LISTED) -> str:
        """Its row among the tasks, or where release 0.2 put it among the idle ones."""
        return TASKS + self.escaped if where == LISTED else f"{IDLE_TASKS}{where}!{self.escaped}"


class Pause(NamedTuple):
    since: float
    reason: str | None


class Blocked(NamedTuple):
    """A held key has kept a series from running."""

    since: float
    lease: str  # the key's row
    reason: str


Replaced = tuple[int, int, str]
"""The first and last second in which a schedule was in force before an edit, and its text."""


class State(NamedTuple):
    """The rest of what a store knows of a task. The row is JSON, without the default values."""

    born: int | None = None  # when its first schedule was first seen
    since: int | None = None  # when its schedule last changed
    adopting: tuple[str, int] | None = None  # a new schedule's start, while the old has a backlog
    described: str = ""  # the digest of the schedule whose text is stored
    noticed: tuple[str, int] | None = None  # when health() first saw a schedule that nobody serves
    listing: str | None = None
    succeeded: int | None = None
    retrying: int | None = None  # an instant whose run may be between attempts
    blocked: Blocked | None = None
    stuck: bool = False  # that has been announced
    bookmarks: tuple[tuple[int, ...], ...] = ()  # the cursor's gaps, as (after, after, before)
    paused: Pause | None = None
    pauses: tuple[tuple[int, int], ...] = ()  # the first and last second of each recent one
    resumed: int | None = None
    missed: tuple[int, ...] = ()  # only read: release 0.2's unannounced (first, last, count)
    trim_from: str = ""  # events before this one were still running when last looked at
    reruns: int = 0
    due: int | None = None  # a stored schedule's entry in the index
    revision: str = ""  # new whenever that schedule's definition changes
    previous: tuple[Replaced, ...] = ()  # oldest first
    followers: tuple[str, ...] = ()  # the tasks that have rows for that schedule
    ran: tuple[int, ...] = ()  # instants that ran for a deleted schedule with the same id
    unknown: str = ""  # the JSON of a later release's members

    # Series that share a schedule mostly have the same state, so both ways are cached.
    @staticmethod
    @lru_cache(256)
    def read(row: str | None) -> State:
        members = json.loads(row or "{}")
        members.pop("paused_upstream", None)  # release 0.2 wrote it, and nothing would clear it
        known = {name: _frozen(members.pop(name)) for name in State._fields[:-1] if name in members}
        for name, kind in (("paused", Pause), ("blocked", Blocked)):
            known[name] = known.get(name) and kind(*known[name])
        return State(**known, unknown=to_json(members) if members else "")

    @lru_cache(256)
    def __str__(self) -> str:
        pairs = zip(self._field_defaults.items(), self[:-1], strict=False)
        members = {name: value for (name, default), value in pairs if value != default}
        return to_json(members | json.loads(self.unknown) if self.unknown else members)


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if type(value) is list else value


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

    def get(self, member: str) -> Any:
        """A member, or None. Most records lack it, and then their JSON isn't parsed."""
        return self.details.get(member) if f'"{member}":' in self.details_json else None

    @property
    def is_queued(self) -> bool:
        """Whether it was claimed, and no task of its group has started."""
        return self.details_json.startswith(_QUEUED)

    @property
    def is_behind_retry(self) -> bool:
        """Whether it is queued in a group whose first task is between attempts."""
        return self.details_json.startswith(_QUEUED + "retry")

    @property
    def is_handed_back(self) -> bool:
        """Whether it never started, and its process has left it for another to take."""
        return self.is_queued and self.owner == NOBODY and not self.get("rerun")

    @property
    def is_free(self) -> bool:
        """Whether its instant has never run, and nobody has it."""
        return self.is_handed_back or self.effective_status == "missed"

    @property
    def awaits_retry(self) -> bool:
        """Whether it is between attempts, and any replica may make the next."""
        return self.status == "failed" and self.get("retry_at") is not None

    @property
    def is_unfinished(self) -> bool:
        return self.status == "running" or self.awaits_retry

    @property
    def effective_status(self) -> str:
        """Its status, unless the instant has been rerun since. Then, how that went."""
        return self.get("rerun") or self.status

    @property
    def is_done(self) -> bool:
        """Whether it succeeded, or its task chose to skip it."""
        status = self.effective_status
        has_run = self.get("rerun") or self.get("attempts")
        return status == "succeeded" or (status == "skipped" and bool(has_run))

    @property
    def is_placeholder(self) -> bool:
        """Whether it only keeps a late tick from running an instant that has been rerun."""
        return self.status == "skipped" and bool(self.get("placeholder"))

    def amended(self, **members: Any) -> Record:
        """With these members set, or removed if they are None."""
        details = {k: value for k, value in (self.details | members).items() if value is not None}
        return self._replace(details_json=to_json(details))

    def __str__(self) -> str:
        return " ".join(self)


class RecordWriter:
    """Writes the records of one occurrence. It joins text by hand, as a tick may have thousands."""

    __slots__ = ("_shared",)

    def __init__(self, trace_id: str, **details: str) -> None:
        claimed_at, replica = clock().time(), this_replica()
        self._shared = (
            f'"trace":{_quoted(trace_id)},"claimed":{claimed_at:.3f},"replica":{_quoted(replica)}'
        )
        if details:
            self._shared += "," + to_json(details)[1:-1]

    def queued(self, owner: str, is_behind_retry: bool) -> str:
        waits_for = "retry" if is_behind_retry else "delay"
        return f'running {owner} {_QUEUED}{waits_for}",{self._shared}}}'

    def claimed(self, owner: str) -> str:
        return f"running {owner} {{{self._shared}}}"

    def started(self, owner: str, at: float) -> str:
        return f'running {owner} {{{self._shared},"started":{at:.6f}}}'

    def ended(
        self,
        status: str,
        owner: str,
        timing: tuple[float, float, int] | None = None,
        reason: str | None = None,
        result: str = "",
    ) -> str:
        """`timing` is its start, duration and attempts. `result` comes from `result_members`."""
        members = self._shared
        if timing:
            members += ',"started":%.6f,"duration":%.6f,"attempts":%d' % timing  # noqa: UP031
        if reason:
            members += f',"reason":{_quoted(reason)}'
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
    total: int = 1  # how many instants it stands for. With 0, only `on_end` hooks hear of it.


def write_in_flight(runs: list[str], news: list[News]) -> str:
    return to_json({"runs": runs, "news": news})


def read_in_flight(row: str) -> tuple[list[str], list[News]]:
    """The keys of a session's running records, and what it has yet to announce."""
    members = json.loads(row)
    return members["runs"], [News(*each) for each in members["news"]]
