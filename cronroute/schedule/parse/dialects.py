"""What sets each dialect apart: data for the one parser and the one writer."""

from cronroute.errors import ValidationError
from cronroute.schedule.text import quote

FIVE = "minute hour day month weekday"
MACROS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}


class Dialect:
    """The defaults are the standard dialect's."""

    # The fields, in order, of each form that an expression may take.
    layouts: tuple[str, ...] = (FIVE, f"second {FIVE}", f"second {FIVE} year")
    sunday = 0  # its number; where that is 0, 7 is Sunday too
    last_weekday = 7  # where `1/2` stops
    last_year = 2199
    # The calendar terms and other extras that it has.
    syntax = frozenset({"L", "L-n", "LW", "L-nW", "nW", "dL", "d#n", "?", "+", "@", "TZ="})
    # The terms that may share a field with other items.
    listable = frozenset({"*", "L", "L-n", "LW", "L-nW", "nW", "dL", "d#n"})
    wraps = False  # `22-2` is 22, 23, 0, 1, 2
    wraps_with_step = False
    sunday_ends_range = True
    equal_ends = True  # `5-5` is 5
    weekday_steps = True
    named_steps = True  # `JAN/3`
    whole_steps = True  # `*/60`
    steps_to_highest = False  # without whole steps, a step may still be the field's highest value
    bare_steps = False  # `/30` is `*/30`
    star_means_and = False  # a day field that starts with `*` must hold together with the other
    terms_with_or = True  # W, # and dL may stand beside the other day field
    last_nearest = 31  # the highest nW
    one_day_field = False  # the other must be `?`
    wrapper = ""

    def __init__(self, name: str, **differences: object) -> None:
        self.name = name
        vars(self).update(differences)
        # The units of each layout, by their number, shortest first.
        self.units = {len(units): units for units in map(str.split, self.layouts)}


STANDARD = Dialect("standard")
DIALECTS = {
    dialect.name: dialect
    for dialect in (
        STANDARD,
        Dialect("crontab", layouts=(FIVE,), syntax={"@", "TZ="}, star_means_and=True),
        Dialect(
            "croniter",
            layouts=(FIVE, f"{FIVE} second", f"{FIVE} second year"),
            last_weekday=6,
            last_year=2099,
            syntax={"L", "nW", "Wn", "dL", "Ld", "d#n", "?", "@"},
            listable={"L", "dL", "d#n"},
            wraps=True,
            sunday_ends_range=False,
            equal_ends=False,
            terms_with_or=False,
            last_nearest=28,  # it moves 31W to the end of a shorter month
        ),
        Dialect(
            "quartz",
            layouts=(f"second {FIVE}", f"second {FIVE} year"),
            sunday=1,
            syntax={"L", "L-n", "LW", "L-nW", "nW", "dL", "d#n", "L=SAT", "?"},
            listable={"*", "L", "L-n", "LW", "L-nW", "nW"},
            steps_to_highest=True,
            bare_steps=True,
            wraps=True,
            wraps_with_step=True,
            sunday_ends_range=False,
            named_steps=False,
            whole_steps=False,
            one_day_field=True,
        ),
        Dialect(
            "aws",
            layouts=(f"{FIVE} year",),
            sunday=1,
            syntax={"L", "nW", "dL", "d#n", "L=SAT", "?"},
            listable=set(),
            wraps=True,
            sunday_ends_range=False,
            weekday_steps=False,
            whole_steps=False,
            one_day_field=True,
            wrapper="cron",
        ),
        Dialect(
            "cloudflare",
            layouts=(FIVE,),
            sunday=1,
            syntax={"L", "L-n", "LW", "L-nW", "nW", "dL", "d#n", "L=SAT"},
            listable=set(),
            sunday_ends_range=False,
            whole_steps=False,
        ),
    )
}


def find_dialect(name: object) -> Dialect:
    dialect = DIALECTS.get(name.strip().lower()) if isinstance(name, str) else None
    if dialect is None:
        raise ValidationError(f"Unknown dialect {quote(name)}: use one of {', '.join(DIALECTS)}.")
    return dialect
