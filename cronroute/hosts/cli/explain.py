"""The commands that need no app. They import neither asyncio nor routing."""

from argparse import Namespace
from datetime import UTC
from itertools import islice

from cronroute import ValidationError, parse_cron
from cronroute.hosts.cli import output
from cronroute.hosts.cli.arguments import join_expression
from cronroute.hosts.times import read_time
from cronroute.schedule import needs_seed, zone_name


def explain_command(args: Namespace) -> int:
    text = join_expression(args.expression)
    seed = args.seed
    if seed is None and needs_seed(text) and args.dialect == "standard":
        raise ValidationError(
            "H stands for a value picked from a task's name: give that name with --seed NAME."
        )
    as_typed = parse_cron(text, dialect=args.dialect, seed=seed)
    schedule = parse_cron(as_typed, timezone=args.timezone)
    zone = zone_name(schedule.timezone or UTC)
    after = None if args.after is None else read_time(args.after, "--after", schedule.timezone)
    converted = None if args.to is None else as_typed.to(args.to)
    if converted and not args.json:
        output.show(converted)
        if zone != "UTC" and as_typed.timezone is None:
            output.note(f"The expression names no zone: set {zone} on the platform.")
        return output.OK
    description = schedule.describe(locale=args.locale, use_24_hour=args.use_24_hour)
    runs = list(islice(schedule.iter(after), args.count))
    if args.json:
        facts = {"expression": str(as_typed), "description": description, "timezone": zone}
        output.show_json({**facts, "next": runs, "converted": converted})
    else:
        lines = [output.format_time(run, seconds=not schedule.on_whole_minutes) for run in runs]
        ended = ["No more runs."] if len(runs) < args.count else []
        output.show(description, "", *lines, *ended)
    return output.OK


def version_command(_: Namespace) -> int:
    from importlib import metadata

    output.show(f"cronroute {metadata.version('cronroute')}")
    return output.OK
