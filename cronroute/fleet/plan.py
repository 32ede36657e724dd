"""The scheduler's decisions, as pure functions: which instant a series runs, and who gets it."""

import math
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from typing import NamedTuple

from cronroute.core.report import Status
from cronroute.fleet.format import FOREVER, NEVER, Record, State
from cronroute.fleet.timing import Timing

INTERRUPTED = (Status.LOST, Status.CANCELLED)

Interval = tuple[int, int]
"""A first and a last second."""


class Span(NamedTuple):
    """The instants of `timing` from `first` to `last`, both included."""

    first: int
    last: int
    timing: Timing


def pauses_of(state: State) -> list[Interval]:
    """Its recent pauses. One that goes on ends at FOREVER."""
    pauses = list(state.pauses)
    if state.resumed is not None and all(last < state.resumed for _, last in pauses):
        pauses.append((NEVER, state.resumed))  # release 0.2 noted only when a pause ended
    if state.paused:
        pauses.append((math.ceil(state.paused.since), FOREVER))
    return pauses


def inherited_pauses(run_if: str, of_dependencies: Sequence[Sequence[Interval]]) -> list[Interval]:
    """When a follower can't run, because the tasks that it follows are paused."""
    if run_if == "succeeded":  # any one of them stops it
        return [pause for pauses in of_dependencies for pause in pauses]
    shared = [(NEVER, FOREVER)]
    for pauses in of_dependencies:
        overlaps = ((max(a[0], b[0]), min(a[1], b[1])) for a in shared for b in pauses)
        shared = [(first, last) for first, last in overlaps if first <= last]
    return shared


def outside(spans: list[Span], pauses: Iterable[Interval]) -> list[Span]:
    for begins, ends in pauses:
        pieces = (
            Span(*piece, timing)
            for first, last, timing in spans
            for piece in ((first, min(last, begins - 1)), (max(first, ends + 1), last))
        )
        spans = [piece for piece in pieces if piece.first <= piece.last]
    return spans


def first_of(spans: Iterable[Span], earliest: int = NEVER) -> int | None:
    for first, last, timing in spans:
        if (instant := timing.first(max(first, earliest), last)) is not None:
            return instant
    return None


def latest_of(spans: Sequence[Span], most: int) -> list[int]:
    """The latest `most` instants, latest first."""
    found: list[int] = []
    for first, last, timing in reversed(spans):
        found += timing.latest(first, last, most)
    return found[:most]


def count_of(spans: Iterable[Span]) -> int:
    return sum(timing.count(first, last) for first, last, timing in spans)


def plan(unseen: Sequence[Span], coalesce: bool, earliest: int) -> int | None:
    """The instant to run next, of those that are due. All before it are missed.

    `earliest` is the oldest that `catch_up` allows.
    """
    if not coalesce:
        return first_of(unseen, earliest)
    latest = latest_of(unseen, 1)
    return latest[0] if latest and latest[0] >= earliest else None


class Standing(NamedTuple):
    """How an instant stands for one task of its group."""

    record: Record | None = None  # None if it has none, or one that is ours
    is_too_old: bool = False  # it has no record, but may have had one
    is_overtaken: bool = False  # a later instant has been claimed


class Decision(Enum):
    TAKE = auto()
    RESUME = auto()  # make the next attempt of a run that its process has left
    REPEAT = auto()  # run it again, as it was interrupted and is idempotent
    REFUSE = auto()


# Looking a member up on its enum is slow enough to show in a tick of thousands.
TAKE, RESUME, REPEAT, REFUSE = Decision


def decide(standings: Sequence[Standing], may_resume: bool, repeat_since: float | None) -> Decision:
    """Whether a replica gets a group for an instant.

    `repeat_since` is the earliest claim that may be repeated, or None if none may.
    """
    if any(each.is_too_old for each in standings):
        return REFUSE
    records = (each.record for each in standings)
    taken = [each for each in records if each and not each.is_free]
    if not taken:
        return TAKE
    if may_resume and len(taken) == 1 and taken[0].awaits_retry:
        return RESUME
    may_repeat = (
        repeat_since is not None
        and any(each.effective_status in INTERRUPTED for each in taken)
        and all(each.effective_status not in (Status.RUNNING, Status.FAILED) for each in taken)
        and all((each.get("claimed") or repeat_since) >= repeat_since for each in taken)
        and not any(each.get("cancel") for each in taken)
        and not any(each.is_overtaken for each in standings)  # old results never land on new ones
    )
    return REPEAT if may_repeat else REFUSE
