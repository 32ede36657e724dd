"""Giving a task's expression its zone and its seed, as the task joins a handler."""

from __future__ import annotations

from datetime import tzinfo
from weakref import WeakValueDictionary

from cronroute.schedule.core import parse_cron, text_of
from cronroute.schedule.parse.reader import has_hashed_field
from cronroute.schedule.schedule import Schedule
from cronroute.schedule.zones import resolve_zone

TYPE_CHECKING = False
if TYPE_CHECKING:
    from cronroute.schedule.core import Expression

# The schedules that tasks hold. It has no limit to outgrow, and forgets each when its tasks go.
_in_use: WeakValueDictionary[tuple[str, str, int], Schedule] = WeakValueDictionary()


def bind_schedule(
    expr: Expression,
    *,
    timezone: str | tzinfo | None,
    default_zone: str | tzinfo,
    seed: str | None,
) -> Schedule:
    """A task's schedule, which always has a zone. Equal text in one zone gives one object.

    Args:
        expr: Anything that `parse_cron` reads.
        timezone: The task's own zone, or None.
        default_zone: The zone to use if neither `timezone` nor the expression names one.
        seed: The task's name. It matters only if the expression has an `H`.

    Raises:
        InvalidCron: If the expression can't be read.
        ValidationError: If a zone is unknown, or `timezone` isn't the expression's own zone.
    """
    if timezone is not None or not isinstance(expr, Schedule):
        expr = parse_cron(expr, timezone=timezone, seed=seed if needs_seed(expr) else None)
    form, zone = expr._form, expr._zone or resolve_zone(default_zone)
    # Some tzinfos can't be hashed. The schedule holds its zone, so the id isn't used again.
    key = form.text, form.dialect.name, id(zone)
    return _in_use.setdefault(key, Schedule(form, zone))


def needs_seed(expr: object) -> bool:
    """Whether the expression has an `H`, so that it can't be read until its seed is known."""
    if isinstance(expr, list | tuple):
        return any(has_hashed_field(text_of(item) or "") for item in expr)
    return has_hashed_field(text_of(expr) or "")
