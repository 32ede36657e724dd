"""The commands and their options."""

from __future__ import annotations

import re
import sys
from argparse import SUPPRESS, Action, ArgumentParser, ArgumentTypeError, Namespace

from cronroute.errors import ValidationError
from cronroute.schedule.parse.dialects import DIALECTS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn

STORE_VARIABLE = "CRONROUTE_STORE"
MOST_ROWS = 100_000


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        message = re.sub(r"://\S+", "://...", message)  # a URL may hold a password
        raise ValidationError(f"{message.rstrip('.')}. See `{self.prog} --help`.")


class _Once(Action):
    """For an option whose earlier values would otherwise be dropped, and their tasks with them."""

    def __call__(self, parser: ArgumentParser, args: Namespace, value: object, *_: object) -> None:
        if getattr(args, self.dest) is not None:
            parser.error(f"give {self.option_strings[0]} once: each tick has one schedule")
        setattr(args, self.dest, value)


def read_arguments(argv: list[str] | None) -> Namespace:
    parser = _parser()
    words = sys.argv[1:] if argv is None else argv
    args, extra = parser.parse_known_args(words or ["--help"])
    if extra and getattr(args, "cron", None) and not extra[0].startswith("-"):
        args.parser.error('the shell split the expression: quote it, as in --cron "0 * * * *"')
    if len(extra) == 1 and getattr(args, "task", "") is None and not extra[0].startswith("-"):
        args.task = extra.pop()  # argparse loses an optional word that follows an option
    if extra:
        # Only the first, and no value: the rest may be a secret.
        getattr(args, "parser", parser).error(f"unknown argument {extra[0].partition('=')[0]!r}")
    if args.version:
        args.command = "explain", "version_command"
    elif "command" not in args:
        parser.error("name a command")
    return args


def _count(text: str) -> int:
    if not text.strip().isdecimal() or not 0 < int(text) <= MOST_ROWS:
        raise ArgumentTypeError(f"give a whole number from 1 to {MOST_ROWS}")
    return int(text)


def _parser() -> ArgumentParser:
    root = _Parser(prog="cronroute", description="Explain cron expressions, and run tasks.")
    root.add_argument("--version", action="store_true", help="show the version")
    commands = root.add_subparsers(title="commands", metavar="COMMAND")

    def command(name: str, module: str, about: str, *, app: bool = True) -> ArgumentParser:
        parser = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        parser.set_defaults(command=(module, f"{name}_command"), parser=parser)
        parser.add_argument("--json", action="store_true", help="print JSON, and nothing else")
        if app:
            parser.add_argument("app", metavar="APP", help="such as jobs.py or shop.jobs:handler")
        if module in ("viewing", "running"):
            _add_store(parser)
        return parser

    explain = command("explain", "explain", "describe an expression, with its next runs", app=False)
    add = explain.add_argument
    add("expression", metavar="EXPR", nargs="+", help='in quotes, such as "0 9 * * MON-FRI"')
    _add_reading(explain)
    add("-n", "--count", type=_count, default=5, metavar="N", help="how many runs (default: 5)")
    add("--seed", metavar="NAME", help="the task's name, which picks the value of each H")
    add("--after", metavar="TIME", help="show the runs after this time (default: now)")
    add("--locale", default="en", help="the description's language (default: en)")
    add("--12-hour", dest="use_24_hour", action="store_false", help="describe with AM and PM")
    add("--to", metavar="DIALECT", help="print the expression in another dialect")

    command("list", "viewing", "show each task, with its next and last run")

    add = command("history", "viewing", "show recorded runs, newest first").add_argument
    add("task", metavar="TASK", nargs="?", help="only this task")
    add("--status", type=str.lower, help="only this status, such as failed")
    add("--source", help="only this source: cron, manual or an event's")
    add("--since", metavar="TIME", help="a time, or how long ago: 2027-01-31, 36h")
    add("--until", metavar="TIME", help="the same")
    add("-n", "--limit", type=_count, default=20, metavar="N", help="how many (default: 20)")

    check = command("check", "checking", "validate the tasks, and a platform's triggers")
    check.add_argument(
        "--cron", action="append", metavar="EXPR", help="a platform's trigger; give it for each"
    )
    _add_reading(check)

    add = command("triggers", "checking", "propose UTC triggers that cover every task").add_argument
    add("--dialect", default="crontab", help=f"{', '.join(DIALECTS)} (default: crontab)")
    add("-n", "--limit", type=_count, metavar="N", help="at most this many")

    run = command("run", "running", "keep the clock and run the tasks, until stopped")
    run.add_argument(
        "--grace", default="30s", metavar="DURATION", help="time to finish at a stop (default: 30s)"
    )

    tick = command("tick", "running", "run what is due, for a scheduler that keeps the clock")
    tick.add_argument(
        "--cron", action=_Once, metavar="EXPR", help="the trigger's schedule (default: each minute)"
    )
    _add_reading(tick)
    add = tick.add_mutually_exclusive_group().add_argument
    add("--at", metavar="TIME", help="the scheduled time (default: now)")
    add("--kubernetes-job", metavar="NAME", help="read the scheduled time from a Job's name")

    fire = command("fire", "running", "run one task now, with its scheduleless dependents")
    fire.add_argument("task", metavar="TASK", help="the task's name")
    fire.add_argument("--payload", metavar="JSON", help="becomes ctx.trigger.payload")

    for parser in (run, tick, fire):
        parser.add_argument("-q", "--quiet", action="store_true", help="print only what goes wrong")
    return root


def _add_reading(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-z", "--timezone", metavar="ZONE", help="an IANA name, or local (default: UTC)")
    add("--tz", dest="timezone", help=SUPPRESS)
    add("--dialect", default="standard", help=f"{', '.join(DIALECTS)} (default: standard)")


def _add_store(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--store",
        help="for a handler with no store: a SQLite file, a PostgreSQL or Redis URL, or none"
        f" (default: ${STORE_VARIABLE}, else .cronroute.db beside the app)",
    )
    add("--namespace", metavar="NAME", help="your app's name in PostgreSQL or Redis")
    add("--env", metavar="MODULE:NAME", help="ctx.env, or a function that returns it")
