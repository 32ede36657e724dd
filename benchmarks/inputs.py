"""Expressions and times drawn from a seed, in forms that every peer reads."""

from collections.abc import Iterator
from datetime import datetime, tzinfo
from random import Random

RANGES = ((0, 59), (0, 23), (1, 28), (1, 12), (0, 6))
STAR_SHARES = (0.1, 0.3, 0.7, 0.8, 0.65)  # as in real crontabs, most schedules are daily or finer


def _field(chance: Random, low: int, high: int) -> str:
    first, last = sorted(chance.sample(range(low, high + 1), 2))
    step = chance.randint(2, max(2, high // 3))
    listed = ",".join(map(str, sorted(chance.sample(range(low, high + 1), 3))))
    forms = (str(first), str(last), f"*/{step}", f"{first}-{last}", listed)
    return chance.choice(forms)


def expressions(chance: Random, *, calendar: bool = False) -> Iterator[str]:
    """Each is new: none comes twice."""
    seen = set()
    while True:
        fields = [
            "*" if chance.random() < share else _field(chance, *limits)
            for limits, share in zip(RANGES, STAR_SHARES, strict=True)
        ]
        if calendar:
            nth = f"{chance.randint(0, 6)}#{chance.randint(1, 4)}"
            fields[2], fields[4] = chance.choice((("L", "*"), ("*", nth)))
        elif fields[2] != "*":
            fields[4] = "*"  # peers differ on two day fields
        if (text := " ".join(fields)) not in seen:
            seen.add(text)
            yield text


def starts(chance: Random, zone: tzinfo, count: int) -> list[datetime]:
    """Whole seconds in 2026-2030."""
    return [
        datetime.fromtimestamp(chance.randrange(1767225600, 1924992000), zone) for _ in range(count)
    ]
