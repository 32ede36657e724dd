from datetime import timedelta

import pytest

from cronroute import ValidationError
from cronroute.runtime.arguments import seconds


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (1.5, 1.5),
        (timedelta(days=1), 86400),
        ("30", 30),
        ("1h30m", 5400),
        (" 1H 30M\n", 5400),
        ("1 hour, 30 minutes", 5400),
        ("1.5h", 5400),
        ("250ms", 0.25),
        ("2\N{NO-BREAK SPACE}d", 172800),
    ],
)
def test_durations(value, expected):
    assert seconds(value, "limit") == expected


@pytest.mark.parametrize(
    "value",
    ["", "h", "1h30", "1,5h", "-5s", "1 month", "1.2.3s", "1s" * 100, -1, float("nan"), True, None],
)
def test_what_is_no_duration(value):
    with pytest.raises(ValidationError, match=r"limit=.* is not a duration"):
        seconds(value, "limit")
