"""What makes tasks run: a tick of a platform's clock, or an event."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, ClassVar
from uuid import uuid4

from cronroute.errors import ValidationError
from cronroute.runtime.clock import clock
from cronroute.schedule import Schedule, parse_cron

if TYPE_CHECKING:
    from cronroute.schedule import Expression

LONGEST_NAME = 1000
MANUAL = "manual"
CLOCK_SKEW = 60  # seconds by which the clocks of replicas and schedulers may differ


@dataclass(frozen=True, slots=True, init=False)
class Tick:
    """A platform's wake-up call. `at` defaults to now; a naive one is UTC, and so is `cron`."""

    source: ClassVar[str] = "cron"
    name: ClassVar[str] = "tick"
    payload: ClassVar[None] = None

    at: datetime
    cron: Expression | None
    schedule: Schedule | None = field(repr=False)

    def __init__(self, *, at: datetime | None = None, cron: Expression | None = None) -> None:
        if at is None:
            at = datetime.fromtimestamp(clock().time(), UTC)
        elif not isinstance(at, datetime):
            raise ValidationError(f"A tick's `at` is a datetime, not {at!r:.60}.")
        object.__setattr__(self, "at", at.astimezone(UTC) if at.tzinfo else at.replace(tzinfo=UTC))
        object.__setattr__(self, "cron", cron)
        object.__setattr__(self, "schedule", None if cron is None else parse_cron(cron))


@dataclass(frozen=True, slots=True, init=False)
class Event:
    """Something that happened. With a store, a task succeeds at most once for a source's `id`."""

    source: str
    name: str
    payload: Any = field(repr=False)
    id: str

    def __init__(
        self, source: str, name: str, payload: Any = None, *, id: str | int | None = None
    ) -> None:
        identity = uuid4().hex if id is None else id if isinstance(id, str) else str(id)
        object.__setattr__(self, "source", check_name(source, "An event's source"))
        object.__setattr__(self, "name", check_name(name, "An event's name"))
        object.__setattr__(self, "payload", payload)
        object.__setattr__(self, "id", check_name(identity, "An event's id"))


def check_name(name: object, what: str) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= LONGEST_NAME:
        raise ValidationError(
            f"{what} is text of 1 to {LONGEST_NAME} characters, not {name!r:.60}."
        )
    return name
