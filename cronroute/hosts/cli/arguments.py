"""The commands and their options, and the values that people type for them.

The command `name` is carried out by `name_command`, in the module that it is added with.
"""

from __future__ import annotations

import os
import re
import sys
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError, Namespace
from functools import partial

from cronroute import Schedule, ValidationError, parse_cron
from cronroute.runtime.arguments import seconds
from cronroute.schedule import DIALECTS, needs_seed, quote

TYPE_CHECKING = False  # importing `typing` would slow every command down
if TYPE_CHECKING:
    from argparse import _SubParsersAction
    from collections.abc import Sequence
    from datetime import tzinfo
    from typing import NoReturn

STORE_VARIABLE = "CRONROUTE_STORE"
TOKEN_VARIABLE = "CRONROUTE_TOKEN"
USE_A_STORE = ("running", "operating")  # the modules whose commands open the app's store


class _Parser(ArgumentParser):
    """Raises ValidationError for a mistake, where argparse would print its usage and exit."""

    def error(self, message: str) -> NoReturn:
        message = re.sub(r"://\S+", "://...", message)  # a URL may hold a password
        raise ValidationError(f"{message.rstrip('.')}. See `{self.prog} --help`.")


class _Commands:
    """Adds one module's commands, each with the arguments that they all take."""

    def __init__(self, under: _SubParsersAction[_Parser], module: str, takes_app: bool) -> None:
        self.under, self.module, self.takes_app = under, module, takes_app

    def add(self, name: str, about: str) -> ArgumentParser:
        parser = self.under.add_parser(name, help=about, description=about, allow_abbrev=False)
        parser.set_defaults(name=name, module=self.module, parser=parser)
        add = parser.add_argument
        add("--json", action="store_true", help="print JSON, and nothing else")
        if self.takes_app:
            add("app", metavar="APP", help="such as jobs.py or shop.jobs:handler")
        if self.module in USE_A_STORE:
            add("--env", metavar="MODULE:NAME", help="ctx.env, or a function that returns it")
        if self.module in USE_A_STORE and self.takes_app:
            add(
                "--store",
                help="for a handler with no store: a SQLite file, a PostgreSQL or Redis URL, or"
                f" none (default: ${STORE_VARIABLE}, else .cronroute.db beside the app)",
            )
            add("--namespace", metavar="NAME", help="your app's name in PostgreSQL or Redis")
        return parser

    def add_for_task(self, name: str, about: str) -> ArgumentParser:
        parser = self.add(name, about)
        parser.add_argument("task", metavar="TASK", help="the task's name")
        return parser


def read_arguments(argv: Sequence[str] | None, prog: str, *, takes_app: bool) -> Namespace:
    """Parse the command line, or raise ValidationError."""
    parser = _build_parser(prog, takes_app)
    words = sys.argv[1:] if argv is None else argv
    args, extra = parser.parse_known_args(words or ["--help"])
    if extra and args.cron and not extra[0].startswith("-"):
        args.parser.error('the shell split the expression: quote it, as in --cron "0 * * * *"')
    if len(extra) == 1 and getattr(args, "task", "") is None and not extra[0].startswith("-"):
        args.task = extra.pop()  # argparse loses an optional word that follows an option
    if extra and "end" in args and extra[0][:1].isdigit():
        args.parser.error('quote a time that has a space in it, as in "2027-01-31 09:00"')
    if extra:
        # Show only the first, and without its value: the rest may be a secret.
        args.parser.error(f"unknown argument {extra[0].partition('=')[0]!r}")
    if args.version:
        args.module, args.name = "explain", "version"
    elif "module" not in args:
        args.parser.error("name a command")
    return args


def _build_parser(prog: str, takes_app: bool) -> ArgumentParser:
    about = "Explain cron expressions, run tasks, and look after them."
    root = _Parser(prog=prog, description=about)
    root.set_defaults(parser=root, cron=None, schedule_id=None)
    root.add_argument("--version", action="store_true", help="show the version")
    under = root.add_subparsers(title="commands", metavar="COMMAND")
    _add_explain(_Commands(under, "explain", takes_app=False))
    _add_running(_Commands(under, "running", takes_app))
    _add_operating(_Commands(under, "operating", takes_app))
    _add_schedules(_Commands(under, "operating", takes_app))
    _add_checking(_Commands(under, "checking", takes_app))
    return root


def _add_explain(commands: _Commands) -> None:
    explain = commands.add("explain", "describe an expression, with its runs")
    add = explain.add_argument
    add("expression", metavar="EXPR", nargs="+", help='in quotes, such as "0 9 * * MON-FRI"')
    _add_zone_and_dialect(explain)
    add("-n", "--count", type=_row_count, default=5, metavar="N", help="how many runs (default: 5)")
    add("--seed", metavar="NAME", help="the task's name, which picks the value of each H")
    add("--after", metavar="TIME", help="show the runs after this time (default: now)")
    add("--locale", default="en", help="the description's language (default: en)")
    add("--12-hour", dest="use_24_hour", action="store_false", help="describe with AM and PM")
    add("--to", metavar="DIALECT", help="print the expression in another dialect")


def _add_running(commands: _Commands) -> None:
    run = commands.add("run", "run the tasks on time, until stopped")

    about = f"serve the status page, behind the token in ${TOKEN_VARIABLE}"
    web = commands.add("web", about)
    add = web.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=_port, default=8000, help="0 picks a free one (default: 8000)")

    about = "run what is due and exit, for a scheduler that keeps the clock"
    tick = commands.add("tick", about)
    about = "the trigger's schedule (default: each minute)"
    tick.add_argument("--cron", action="append", metavar="EXPR", help=about)
    _add_zone_and_dialect(tick)
    add = tick.add_mutually_exclusive_group().add_argument
    add("--at", metavar="TIME", help="the scheduled time (default: now)")
    add("--kubernetes-job", metavar="NAME", help="read the scheduled time from a Job's name")

    about = "run one task now, with its dependents that have no schedule"
    fire = commands.add_for_task("fire", about)
    fire.add_argument("--payload", metavar="JSON", help="becomes ctx.trigger.payload")

    rerun = commands.add_for_task("rerun", "run a task again for one past time")
    about = "in the task's zone: 2027-01-31T02:30, or a day that has one run, or yesterday"
    rerun.add_argument("time", metavar="TIME", nargs="+", help=about)

    about = "run a task for each time in a range at which it hasn't succeeded"
    backfill = commands.add_for_task("backfill", about)
    add = backfill.add_argument
    add("start", metavar="START", help="a day or a time in the task's zone: 2027-01-24")
    add("end", metavar="END", help="the first day or time to leave out: 2027-01-31, today, now")
    add("--dry-run", action="store_true", help="only list the times that would run")

    for parser in (fire, rerun, backfill):
        parser.add_argument("--upstream", action="store_true", help="run its dependencies first")
    _add_schedule_id(fire, rerun)
    for parser in (run, web):
        _add_grace_and_quiet(parser, "for running tasks to finish at a stop")
    for parser in (tick, fire, rerun, backfill):
        _add_grace_and_quiet(parser, "for a sync task to end after its timeout")


def _add_operating(commands: _Commands) -> None:
    commands.add("list", "show each task, with its next and last run")

    history = commands.add("history", "show recorded runs, newest first")
    add = history.add_argument
    add("task", metavar="TASK", nargs="?", help="only this task")
    add("--status", type=str.lower, help="only this status, such as failed")
    add("--source", help="only this source: cron, manual, rerun or an event's")
    add("--since", metavar="TIME", help="a time, or how long ago: 2027-01-31, 36h")
    add("--until", metavar="TIME", help="only runs before this time")
    add("-n", "--limit", type=_row_count, default=20, metavar="N", help="how many (default: 20)")

    about = "exit 1 if a task is overdue, failing or stuck"
    add = commands.add("health", about).add_argument
    about = "how late a run may be (default: 2m)"
    add("--grace", type=_duration, default="2m", metavar="DURATION", help=about)
    add("--task", dest="tasks", action="append", metavar="TASK", help="only this task; repeatable")

    pause = commands.add_for_task("pause", "stop a task on every replica")
    pause.add_argument("--reason", metavar="TEXT", help="why, for whoever sees that it is paused")
    resume = commands.add_for_task("resume", "let a paused task run again")
    cancel = commands.add_for_task("cancel", "stop a run, on any replica")
    _add_schedule_id(history, pause, resume, cancel)
    commands.add_for_task("forget", "delete the records of a removed task")


def _add_schedules(commands: _Commands) -> None:
    about = "list, put or delete a task's stored schedules"
    parser = commands.under.add_parser("schedules", help=about, description=about)
    parser.set_defaults(parser=parser)
    under = parser.add_subparsers(title="commands", metavar="COMMAND")
    actions = _Commands(under, commands.module, commands.takes_app)

    listing = actions.add_for_task("list", "show stored schedules")
    listing.set_defaults(name="list_schedules")
    add = listing.add_argument
    add("--prefix", default="", metavar="TEXT", help="only the ids that begin with this")
    add("--failing", action="store_true", help="only those that are failing or stuck")
    add("--after", metavar="ID", help="for the next page, the last id on this one")
    add("-n", "--limit", type=_row_count, default=100, metavar="N", help="how many (default: 100)")

    put = actions.add_for_task("put", "add or change a stored schedule")
    add = put.add_argument
    add("schedule_id", metavar="ID", help="your name for the schedule, such as customer-42")
    add("expression", metavar="EXPR", nargs="+", help="in quotes; or a time, to run once")
    add("--payload", metavar="JSON", help="becomes ctx.trigger.payload")
    add("--starts", metavar="TIME", help="no run before this time, in the schedule's zone")
    add("--ends", metavar="TIME", help="no run at or after this time")
    _add_zone(put, "the task's")

    delete = actions.add_for_task("delete", "delete one, with its history")
    delete.add_argument("schedule_id", metavar="ID", help="the schedule's id")


def _add_checking(commands: _Commands) -> None:
    about = "validate the tasks, and a platform's triggers"
    check = commands.add("check", about)
    check.add_argument(
        "--cron", action="append", metavar="EXPR", help="a platform's trigger; give it for each"
    )
    _add_zone_and_dialect(check)

    about = "propose UTC triggers that cover every task"
    add = commands.add("triggers", about).add_argument
    add("--dialect", default="crontab", help=f"{', '.join(DIALECTS)} (default: crontab)")
    add("-n", "--limit", type=_row_count, metavar="N", help="at most this many")


def _add_zone_and_dialect(parser: ArgumentParser) -> None:
    _add_zone(parser, "UTC")
    parser.add_argument(
        "--dialect", default="standard", help=f"{', '.join(DIALECTS)} (default: standard)"
    )


def _add_zone(parser: ArgumentParser, default: str) -> None:
    add = parser.add_argument
    add("-z", "--timezone", metavar="ZONE", help=f"an IANA name, or local (default: {default})")
    add("--tz", dest="timezone", help=SUPPRESS)


def _add_schedule_id(*parsers: ArgumentParser) -> None:
    about = "one of the task's stored schedules"
    for parser in parsers:
        parser.add_argument("--schedule-id", metavar="ID", help=about)


def _add_grace_and_quiet(parser: ArgumentParser, purpose: str) -> None:
    about = f"how long to wait {purpose} (default: 25s)"
    parser.add_argument("--grace", type=_duration, default="25s", metavar="DURATION", help=about)
    parser.add_argument("-q", "--quiet", action="store_true", help="print only what goes wrong")


def _duration(text: str) -> float:
    try:
        return seconds(text, "it")
    except ValidationError:
        raise ArgumentTypeError(f"{text!r:.60} is not a duration, such as 30s or 1h30m") from None


def _whole_number(least: int, most: int, text: str) -> int:
    if not text.strip().isdecimal() or not least <= int(text) <= most:
        raise ArgumentTypeError(f"give a whole number from {least} to {most}")
    return int(text)


_port = partial(_whole_number, 0, 65535)
_row_count = partial(_whole_number, 1, 100_000)


def join_expression(words: list[str]) -> str:
    """An expression typed with no quotes, unless the shell put file names in place of * or ?."""
    if len(words) > 1 and (file := next(filter(os.path.lexists, words), None)):
        raise ValidationError(
            f"The shell replaced a * or ? with file names, such as {quote(file)}."
            ' Put the expression in quotes, as in "0 9 * * *"'
        )
    return " ".join(words)


def read_trigger(text: str, dialect: str, zone: str | tzinfo | None) -> Schedule:
    """The value of `--cron`: the schedule of a platform's trigger."""
    if dialect == "standard" and needs_seed(text):
        raise ValidationError(
            "--cron can't have an H, whose value depends on a task's name. Give the values that"
            " were picked, as `cronroute list` shows them."
        )
    return parse_cron(text, dialect=dialect, timezone=zone)


def read_payload(text: str | None) -> object:
    import json

    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValidationError(
            f"--payload is not JSON ({error}). Quote it for the shell, as in '{{\"id\": 7}}'."
        ) from None
