"""What the readers raise. `explain` turns it into the error that users see."""

from __future__ import annotations

from cronroute.errors import InvalidCron

FIELD_NAMES = {"day": "day-of-month", "weekday": "day-of-week"}


class Fault(InvalidCron):
    """What is wrong and how to fix it, without the expression around it.

    `item` is the text at fault, for finding it in the expression.
    """

    def __init__(
        self,
        problem: str,
        hint: str,
        field: str | None = None,
        item: str | None = None,
        span: tuple[int, int] | None = None,
    ) -> None:
        super().__init__(f"{problem}: {hint}", field=field, span=span, hint=hint)
        self.problem, self.item = problem, item
