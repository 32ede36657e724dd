"""Whether a replica gets a group for an instant. A pure function of what the store holds."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from cronroute.core.report import Status
from cronroute.fleet.format import FOR_PLACE

INTERRUPTED = (Status.LOST, Status.CANCELLED)


class Standing(NamedTuple):
    """How the instant stands for one task."""

    status: str | None = None  # None if it has no record, or one that is ours
    queued: str | None = None  # what its record waits for, if the group hasn't started
    claimed_at: float | None = None
    is_too_old: bool = False  # it has no record, but may have had one
    is_overtaken: bool = False  # a later instant has been claimed


class Decision(Enum):
    TAKE = auto()
    CATCH_UP = auto()  # take it, if its keys are free
    REPEAT = auto()  # the same, though it has been interrupted before
    STAND_BY = auto()  # another replica has it but no place: take it over if we get one first
    REFUSE = auto()


# Looking a member up on its enum is slow enough to show in a tick of thousands.
TAKE, CATCH_UP, REPEAT, STAND_BY, REFUSE = Decision


def decide(standings: Sequence[Standing], has_place: bool, repeat_since: float | None) -> Decision:
    """`repeat_since` is the earliest claim that may be repeated, or None if none may."""
    taken = []
    missed = 0
    for standing in standings:
        if standing.is_too_old:
            return REFUSE
        if standing.status is None:
            continue
        if standing.status == Status.MISSED:
            missed += 1
        else:
            taken.append(standing)
    if not taken:
        return CATCH_UP if missed == len(standings) else TAKE
    if len(taken) == len(standings) and all(each.queued == FOR_PLACE for each in taken):
        return TAKE if has_place else STAND_BY
    may_repeat = (
        repeat_since is not None
        and any(each.status in INTERRUPTED for each in taken)
        and all(each.status not in (Status.RUNNING, Status.FAILED) for each in taken)
        and all((each.claimed_at or repeat_since) >= repeat_since for each in taken)
        and not any(each.is_overtaken for each in standings)  # old results never land on new ones
    )
    return REPEAT if may_repeat else REFUSE
