"""What every stage of the builder has, and the stages that follow once the days are chosen.

A stage is a class whose methods are the steps that can come next.
"""

from __future__ import annotations

from datetime import date, time, tzinfo
from typing import TYPE_CHECKING, Any, Self, TypeVar

from cronroute.errors import ValidationError
from cronroute.schedule.builder.arguments import read_moment, read_months, read_times
from cronroute.schedule.builder.expression import StepMissing, write
from cronroute.schedule.builder.hints import hint_for
from cronroute.schedule.builder.plan import Plan
from cronroute.schedule.core import is_valid_cron, parse_cron
from cronroute.schedule.zones import resolve_zone

NextStage = TypeVar("NextStage", bound="Stage")


class Stage:
    """The choices made so far. A step copies them, so any stage can be kept and reused."""

    __slots__ = ("_plan",)

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def __repr__(self) -> str:
        return f"<unfinished cron(): add one of {self._steps()}>"

    def _then(self, stage: type[NextStage], **changes: Any) -> NextStage:
        return stage(self._plan.with_choices(changes))

    def _choose(self, step: str, **choices: Any) -> Self:
        """A step that may come in any order, but only once, so no choice is silently dropped."""
        if any(getattr(self._plan, name) for name in choices):
            raise ValidationError(
                f"{step}() would replace what an earlier step chose: give it once"
            )
        return self._then(type(self), **choices)

    def _steps(self) -> str:
        return ", ".join(f"{name}()" for name in dir(self) if not name.startswith("_"))

    if not TYPE_CHECKING:  # a type checker would take any name to be a step

        def __getattr__(self, name):
            if name.startswith("_"):
                raise AttributeError(name)
            hint = hint_for(name, dir(self))
            raise AttributeError(
                f"{name}() is not a step here.{hint} The steps that can follow are {self._steps()}"
            )


class Builder(Stage):
    """A stage that is a whole schedule, accepted wherever an expression is."""

    __slots__ = ("_text",)

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        # Written now, so that the step at fault is the one that raises.
        try:
            text = write(plan)
        except StepMissing:
            text = ""
        self._text = text
        if plan.days and plan.months and not is_valid_cron(f"0 0 {plan.days} {plan.months} *"):
            raise ValidationError(
                f"this would never run: none of those months has day {plan.days}. "
                "For the end of a month, use on().last_day()"
            )
        if ";" in text or "@" in text:  # these have limits, which the parser names
            parse_cron(text, seed="any")

    def build(self) -> str:
        """The expression as text, to store or to show.

        You don't need it to use the schedule: whatever takes an expression takes a builder.

        Returns:
            Five cron fields, or six with seconds. Where plain cron can't keep what was asked, a
            list of expressions, an `@every` or an `@at`.

        Raises:
            ValidationError: A step is missing, such as `starting()` after `every(2).weeks()`.

        Example:
            >>> from cronroute import cron
            >>> cron().every().day().at("8:30", "17:00").build()
            '30 8 * * *; 0 17 * * *'
        """
        try:
            return self._text or write(self._plan)
        except StepMissing as missing:
            raise ValidationError(str(missing)) from None

    __str__ = build

    def in_timezone(self, timezone: str | tzinfo) -> Self:
        """Read the times in this zone.

        Args:
            timezone: An IANA name like "Europe/Berlin", "local", an offset or a `tzinfo`.

        Raises:
            ValidationError: The zone is unknown, or one is already chosen.
        """
        return self._choose("in_timezone", zone=resolve_zone(timezone))

    def starting(self, first: str | date) -> Self:
        """Count the interval from this moment. Nothing runs before it.

        Give a fixed moment and not `datetime.now()`, so that every process has the same schedule.

        Args:
            first: Text like "2027-01-04T09:00", a `datetime` or a `date`. It is a wall time in
                the schedule's zone, unless it has a zone of its own. It is the first run, unless
                days of the week or `at()` put that later.

        Raises:
            ValidationError: It can't be read, or the schedule has a window, dates or months.

        Example:
            >>> from cronroute import cron
            >>> cron().every(2).weeks().on().monday().at(9).starting("2027-01-01").build()
            '@every 2w from 2027-01-04T09:00'
        """
        return self._choose("starting", start=read_moment(first))

    def spread(self) -> Self:
        """Let each task have a minute of its own, so that they don't all start together.

        It writes `H`, which is picked by a stable hash of the task's name, or of `seed=`. With no
        `at()`, the hour of a daily schedule is picked too, and for an interval of a minute or less
        it is the second.

        Raises:
            ValidationError: The minute is already chosen, or plain cron can't keep the interval.

        Example:
            >>> from cronroute import cron
            >>> cron().every().day().at(2).spread().build()
            'H 2 * * *'
        """
        return self._then(type(self), spread=True)

    def __repr__(self) -> str:
        return (
            f"<cron {self._text!r}>" if self._text else f"<unfinished cron {self._plan.in_words}>"
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Builder) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def _identity(self) -> object:
        return self._text or self._plan.values()


class Timed(Builder):
    """The days and the time are chosen."""

    __slots__ = ()

    def in_months(self, *months: int | str) -> Builder:
        """Run only in these months.

        Args:
            *months: Names like "december" or "dec", or numbers from 1 to 12.

        Raises:
            ValidationError: A month is unknown, or none of them has the chosen date.
        """
        return self._then(Builder, months=read_months(months))


class Dated(Builder):
    """The days and the months are chosen."""

    __slots__ = ()

    def at(self, when: int | str | time, /, *more: int | str | time) -> Builder:
        """Run at these times of day, and not at midnight.

        Args:
            when: An hour, a `datetime.time`, or text like "09:30", "2:30 pm" or "noon".
            *more: After an hour, its minute and second: `at(14, 30)`. Otherwise, more times.

        Raises:
            ValidationError: A time can't be read.
        """
        return self._then(Builder, times=read_times(when, more))


class Days(Dated):
    """The days are chosen."""

    __slots__ = ()

    def in_months(self, *months: int | str) -> Dated:
        """Run only in these months.

        Args:
            *months: Names like "december" or "dec", or numbers from 1 to 12.

        Raises:
            ValidationError: A month is unknown, or none of them has the chosen date.
        """
        return self._then(Dated, months=read_months(months))

    def at(self, when: int | str | time, /, *more: int | str | time) -> Timed:
        """Run at these times of day, and not at midnight.

        Args:
            when: An hour, a `datetime.time`, or text like "09:30", "2:30 pm" or "noon".
            *more: After an hour, its minute and second: `at(14, 30)`. Otherwise, more times.

        Raises:
            ValidationError: A time can't be read.

        Example:
            >>> from cronroute import cron
            >>> cron().every().weekday().at("9:30 am", "5:30 pm").build()
            '30 9,17 * * 1-5'
        """
        return self._then(Timed, times=read_times(when, more))
