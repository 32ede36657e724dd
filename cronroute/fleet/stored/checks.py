"""Checks what a caller gives to `put`, and turns it into what is stored."""

from __future__ import annotations

import json
import math
from datetime import UTC, datetime, tzinfo
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from cronroute.core.node import Node
from cronroute.core.triggers import in_utc
from cronroute.errors import ValidationError
from cronroute.fleet.catch_up import ON_TIME
from cronroute.fleet.format import Definition, ScheduleRows
from cronroute.fleet.stored.nodes import check_id, schedule_of
from cronroute.runtime.clock import clock
from cronroute.runtime.text import to_json
from cronroute.schedule import Schedule, bind_schedule
from cronroute.schedule.zones import resolve_zone

LONGEST_PAYLOAD = 65536
DEEPEST_PAYLOAD = 100


class Checked(NamedTuple):
    rows: ScheduleRows
    definition: Definition
    schedule: Schedule
    has_ended: bool  # then it is refused, unless the store has it already


def check_schedule(node: Node, id: Any, given: Any, timezone: Any, payload: Any) -> Checked:
    rows = ScheduleRows(node.name, check_id(id))
    zone = None if timezone is None else resolve_zone(timezone)
    if isinstance(given, datetime):
        schedule = _once_at(given, zone, node.timezone)
    else:
        seed = f"{node.name}/{rows.id}"
        schedule = bind_schedule(given, timezone=zone, default_zone=node.timezone, seed=seed)
    text, since = str(schedule), math.floor(clock().time())
    has_ended = schedule.next_timestamp(since) is None
    if has_ended and schedule.expression.lower().startswith("@at"):
        instant = schedule.previous_timestamp(since + 1) or 0
        if since - instant <= max(node.catch_up, ON_TIME):
            since, has_ended = instant - 1, False
    definition = Definition(text, since, _payload_json(payload))
    # As replicas will read it. That refuses a home-made zone, whose name they wouldn't know.
    return Checked(rows, definition, schedule_of(definition), has_ended)


def _once_at(moment: datetime, zone: tzinfo | None, default_zone: tzinfo) -> Schedule:
    instant = math.floor(in_utc(moment, "A one-off's time").timestamp())
    zone = zone or (moment.tzinfo if isinstance(moment.tzinfo, ZoneInfo) else default_zone)
    wall = moment.astimezone(zone) if moment.tzinfo else moment
    text = f"@at {wall:%Y-%m-%dT%H:%M:%S}"
    schedule = bind_schedule(text, timezone=zone, default_zone=UTC, seed="")
    if moment.tzinfo and not schedule.matches_timestamp(instant):  # a repeated hour's second copy
        return _once_at(moment, UTC, UTC)
    return schedule


def _payload_json(payload: Any) -> str:
    if payload is None:
        return "null"
    try:
        text = to_json(payload)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValidationError(f"A schedule's payload must be JSON: {error}.") from None
    if len(text) > LONGEST_PAYLOAD:
        unescaped = json.dumps(payload, ensure_ascii=False, separators=(",", ":"))
        if (size := len(unescaped.encode(errors="replace"))) > LONGEST_PAYLOAD:
            raise ValidationError(
                f"A schedule's payload is {size:,} bytes of JSON, and the limit is 64 KB. Keep the"
                " data in your own database, and put its id here."
            )
    _check_reads_back(payload, 1)
    return text


def _check_reads_back(value: Any, depth: int) -> None:
    """JSON would quietly turn other keys into text, and a run may lack the stack for deep nests."""
    if not isinstance(value, dict | list | tuple):
        return
    if depth > DEEPEST_PAYLOAD:
        raise ValidationError(f"A schedule's payload may be nested {DEEPEST_PAYLOAD} deep at most.")
    if isinstance(value, dict):
        for key in value:
            if not isinstance(key, str):
                raise ValidationError(
                    f"The keys in a schedule's payload must be text, as in JSON: {key!r:.60} would"
                    " not read back as it is. Use str()."
                )
        value = value.values()
    for member in value:
        _check_reads_back(member, depth + 1)
