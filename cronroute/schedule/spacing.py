"""Whether sorted numbers are evenly spaced, for writing them as a step or describing them."""

from collections.abc import Sequence


def step_of(values: Sequence[int]) -> int:
    """The distance between neighbours, or 0 if it varies or there is one value."""
    step = values[1] - values[0] if len(values) > 1 else 0
    return step if step and list(values) == list(range(values[0], values[-1] + 1, step)) else 0


def step_around(values: Sequence[int], size: int) -> int:
    """The step of values that start at 0 and stay even as they wrap round at `size`, or 0."""
    step = step_of(values)
    return step if values[0] == 0 and step * len(values) == size else 0
