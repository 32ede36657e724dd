"""`check` and `triggers`: whether the tasks can run, and on which of a platform's triggers."""

import json
from argparse import Namespace
from collections.abc import Iterator
from datetime import UTC, datetime
from functools import cache
from itertools import islice
from typing import Any

from cronroute import CronHandler, Schedule, Tick, UnroutedTick, ValidationError, parse_cron
from cronroute.hosts.cli import output
from cronroute.hosts.cli.arguments import read_trigger
from cronroute.hosts.cli.loading import BrokenApp, load_app
from cronroute.hosts.overview import FAR_FUTURE
from cronroute.schedule.compare import first_uncovered

RUNS_TO_TRY = 400  # how many coming runs of each task, and of each trigger, `check` routes


def check_command(args: Namespace) -> int:
    """Validate the app and, if any are given, a platform's triggers. It opens no store."""
    output.reserve_stdout(args.undo)
    given = [read_trigger(text, args.dialect, args.timezone) for text in args.cron or ()]
    try:
        handler = load_app(args).handler
    except BrokenApp as error:
        output.show_error(error)
        if args.json:
            output.show_json({"ok": False, "problems": [str(error)]})
        return output.FAILED
    problems = list(_problems(handler, given, int(args.started)))
    if args.json:
        output.show_json({"ok": not problems, "problems": problems})
    else:
        served = f" on {output.counted(len(given), 'trigger')}" if given else ""
        output.show(*problems or [f"OK: {output.counted(len(handler.tasks), 'task')}{served}."])
    return output.FAILED if problems else output.OK


def _problems(handler: CronHandler[Any], given: list[Schedule], now: int) -> Iterator[str]:
    try:
        handler.validate()
    except ValidationError as error:
        yield str(error)
        return
    if not handler.tasks:
        yield "The handler has no tasks. Import the modules that add them, or use discover()."
    view, routed = handler.view, []
    for trigger in dict.fromkeys(given):
        try:
            view.would_run(Tick(at=next(trigger.iter(), None), cron=trigger))
            routed.append(trigger)
        except UnroutedTick as error:
            if not view.accepts_any_tick:
                yield str(error)
    if given and not set(view.tick_schedules) <= set(routed):
        for driver in view.drivers:
            if driver not in routed:
                yield f"driven_by lists {str(driver)!r}, which is not among the triggers."
        yield from _lost_runs(handler, routed, now)


def _lost_runs(handler: CronHandler[Any], triggers: list[Schedule], now: int) -> Iterator[str]:
    """A message for each task that the triggers would sometimes, or always, fail to run.

    It asks the router, since one task's tick can also run those that `after` joins to it.
    """

    @cache
    def run_at(instant: int) -> set[str]:
        at = datetime.fromtimestamp(instant, UTC)
        ticks = (Tick(at=at, cron=each) for each in triggers if each.matches_timestamp(instant))
        return {name for tick in ticks for name in handler.view.would_run(tick)}

    coming = [int(run.timestamp()) for each in triggers for run in islice(each.iter(), RUNS_TO_TRY)]
    samples: dict[tuple[Schedule, ...], set[int]] = {}
    for node in (node for node in handler.view.tasks() if node.schedules):
        if not (instants := samples.setdefault(node.schedules, set())):
            gaps = [first_uncovered(each, triggers, now) for each in node.schedules if triggers]
            instants.update(islice(node.instants(now + 1, FAR_FUTURE, forward=True), RUNS_TO_TRY))
            instants.update(at for at in (*coming, *gaps) if at and node.is_due(at))
        lost = [instant for instant in instants if node.name not in run_at(instant)]
        when = " and ".join(map(str, node.schedules))
        if lost and len(lost) == len(instants):
            yield f"{node.name!r} ({when}) would never run."
        elif lost:
            first = datetime.fromtimestamp(min(lost), UTC)
            yield f"{node.name!r} ({when}) would miss runs, such as {output.format_time(first)}."


def triggers_command(args: Namespace) -> int:
    output.reserve_stdout(args.undo)
    handler = load_app(args).handler
    proposed = handler.triggers(args.dialect, args.limit)
    schedules = [parse_cron(text, dialect=args.dialect) for text in proposed]
    driven_by = list(map(str, schedules))
    if args.json:
        output.show_json({"triggers": proposed, "driven_by": driven_by})
        return output.OK
    output.show(*proposed)
    if not proposed:
        output.note("No task has a schedule.")
    elif set(schedules) != set(handler.view.tick_schedules):
        output.note(f"These are in UTC. Give the handler driven_by={json.dumps(driven_by)}.")
    return output.OK
