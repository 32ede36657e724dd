"""Sets of small numbers as integers: bit n is set when n is a member."""

from cronroute.schedule.memo import Memo


def span(first: int, last: int, step: int = 1) -> int:
    """The set of first, first + step, ... up to last."""
    if step == 1:
        return (2 << last) - (1 << first)
    count = (last - first) // step + 1
    return ((1 << count * step) - 1) // ((1 << step) - 1) << first


def lowest(bits: int) -> int:
    return (bits & -bits).bit_length() - 1


def _list_members(bits: int) -> tuple[int, ...]:
    found = []
    while bits:
        found.append(lowest(bits))
        bits &= bits - 1
    return tuple(found)


members = Memo(_list_members).__getitem__
