"""Sets of small numbers: as integers, where bit n is set if n is a member, and as sorted values."""

from __future__ import annotations

from cronroute.schedule.memo import remembered

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence


def span(first: int, last: int, step: int = 1) -> int:
    """The set of first, first + step, ... up to last."""
    up_to_last = (2 << last) - 1
    if step == 1:
        return up_to_last >> first << first
    bits, reach = 1 << first, step
    while reach <= last:  # doubling stays quick for sets of decades of days
        bits |= bits << reach
        reach *= 2
    return bits & up_to_last


def lowest(bits: int) -> int:
    return (bits & -bits).bit_length() - 1


@remembered
def members(bits: int) -> tuple[int, ...]:
    found = []
    while bits:
        found.append(lowest(bits))
        bits &= bits - 1
    return tuple(found)


def step_of(values: Sequence[int]) -> int:
    """The distance between neighbours, or 0 if it varies or there is one value."""
    step = values[1] - values[0] if len(values) > 1 else 0
    return step if step and list(values) == list(range(values[0], values[-1] + 1, step)) else 0


def step_around(values: Sequence[int], size: int) -> int:
    """The step of values that start at 0 and stay even as they wrap round at `size`, or 0."""
    step = step_of(values)
    return step if values[0] == 0 and step * len(values) == size else 0


def stretches(values: Sequence[int], wrap_at: int = 0) -> list[list[int]]:
    """The values, split wherever one is missing. With `wrap_at=24`, 23 is followed by 0."""
    found: list[list[int]] = []
    for value in values:
        if found and found[-1][-1] == value - 1:
            found[-1].append(value)
        else:
            found.append([value])
    if len(found) > 1 and values[0] == 0 and values[-1] == wrap_at - 1:
        return [*found[1:-1], found[-1] + found[0]]
    return found
