"""Finding the pattern in sorted numbers, and listing them briefly."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from cronroute.schedule.describe.phrases import ELLIPSIS, Phrases
from cronroute.schedule.spacing import step_of

if TYPE_CHECKING:
    from collections.abc import Sequence

MOST_IN_A_ROW = 3  # more neighbours than this are given as a range
_MOST_NUMBERS = 12  # a longer series is cut to "1, 3, 5, ..., 31"


def list_numbers(values: Sequence[int], say: Phrases, form: str) -> str:
    """Like "1, 2 and 10 through 15". `form` is a phrase for each number, such as "ordinal"."""
    if len(values) <= MOST_IN_A_ROW:
        return say.listed([say.counted(form, value) for value in values])
    word = partial(say.counted, form)
    if len(values) > _MOST_NUMBERS and step_of(values) > 1:
        return say.listed(shorten(list(map(word, values))))
    items: list[str] = []
    for stretch in stretches(values):
        if len(stretch) > MOST_IN_A_ROW:
            items.append(say("number_range", word(stretch[0]), word(stretch[-1])))
        else:
            items += map(word, stretch)
    return say.listed(items)


def shorten(series: list[str]) -> list[str]:
    """Enough of an even series to see its step and its end."""
    return [*series[:3], ELLIPSIS, series[-1]]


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
