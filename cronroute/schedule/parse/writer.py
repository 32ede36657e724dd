"""From sets of values to an expression in any dialect."""

from cronroute.errors import InvalidCron
from cronroute.schedule.bits import members, span, step_of, stretches
from cronroute.schedule.parse.dialects import Dialect
from cronroute.schedule.parse.fields import UNITS, FieldReader, readers_of
from cronroute.schedule.search.months import ALL_DAYS, ALL_WEEKDAYS, FINAL, day_text, weekday_text
from cronroute.schedule.search.pattern import Pattern


def bits_of(cron: Pattern) -> list[int]:
    """Each field's set of values, in the order of UNITS."""
    fields = cron.seconds, cron.minutes, cron.hours, cron.days, cron.months, cron.weekdays
    return [*(field.bits for field in fields), cron.years]


def write(pattern: Pattern, dialect: Dialect) -> str:
    """The pattern in a dialect. The InvalidCron says which field the dialect lacks."""
    return write_bits(bits_of(pattern), dialect, pattern.either_day, pattern.follows_clock)


def write_bits(
    bits: list[int], dialect: Dialect, either_day: bool, follows_clock: bool | None
) -> str:
    """An expression for one set of bits a unit, in the order of UNITS.

    `follows_clock` is None where the clocks never change.
    """
    readers = readers_of(dialect)
    sets = dict(zip(UNITS, bits, strict=True))
    needed = {"second"} if sets["second"] != 1 else set()
    needed |= {"year"} if sets["year"] else set()
    layout = next((units for units in dialect.units.values() if needed <= {*units}), None)
    if layout is None:
        missing = sorted(needed - {*dialect.layouts[-1].split()})
        raise InvalidCron(f"it has no {' or '.join(missing)} field")

    words = {unit: spell_field(sets[unit], readers[unit], True) for unit in ("second", "month")}
    words["year"] = spell_field(sets["year"], readers["year"], False) if sets["year"] else "*"
    # A leading star in these two decides what happens when the clocks change.
    for unit in ("minute", "hour"):
        words[unit] = spell_field(sets[unit], readers[unit], follows_clock is not False)
    if follows_clock:
        _force_star(words, ("minute", "hour"), sets, readers)
    _write_days(words, sets, readers, either_day)
    text = " ".join(words[unit] for unit in layout)
    return f"{dialect.wrapper}({text})" if dialect.wrapper else text


def _write_days(
    words: dict[str, str], sets: dict[str, int], readers: dict[str, FieldReader], either_day: bool
) -> None:
    dialect = readers["day"].dialect
    any_day = sets["day"] & ALL_DAYS == ALL_DAYS
    any_weekday = sets["weekday"] & ALL_WEEKDAYS == ALL_WEEKDAYS
    if either_day and (any_day or any_weekday):
        any_day = any_weekday = True
    both = not any_day and not any_weekday
    words["day"] = "*" if any_day else spell_field(sets["day"], readers["day"], not both)
    words["weekday"] = (
        "*" if any_weekday else spell_field(sets["weekday"], readers["weekday"], False)
    )
    if dialect.one_day_field:
        if both:
            raise InvalidCron("it can't restrict both the day of the month and the day of the week")
        words["weekday" if any_weekday else "day"] = "?"
    elif both and not either_day:
        if "+" in dialect.syntax:
            words["weekday"] = "+" + words["weekday"]
        elif not (dialect.star_means_and and _force_star(words, ("day", "weekday"), sets, readers)):
            raise InvalidCron("it can't require both the day of the month and the day of the week")


def _force_star(
    words: dict[str, str],
    units: tuple[str, str],
    sets: dict[str, int],
    readers: dict[str, FieldReader],
) -> bool:
    """Make one of two fields start with a star, as `*/20,7` does, if its values allow."""
    if any(words[unit][0] == "*" for unit in units):
        return True
    for unit in units:
        reader = readers[unit]
        for step in range(2, reader.longest_step + 1):
            stepped = reader.item_bits(f"*/{step}")
            if sets[unit] & stepped == stepped:
                rest = sets[unit] & ~stepped
                words[unit] = f"*/{step}" + (f",{spell_field(rest, reader, False)}" if rest else "")
                return True
    return False


def spell_field(bits: int, reader: FieldReader, star: bool) -> str:
    """One field, with a leading star only if `star` allows it."""
    if reader.unit == "weekday":
        terms = [_weekday_term(term, reader) for term in members(bits & ~ALL_WEEKDAYS)]
        return ",".join(_ranges(bits & ALL_WEEKDAYS, reader.names) + terms)
    if reader.unit == "day" and bits > ALL_DAYS:
        return ",".join([*_ranges(bits & ALL_DAYS), *map(day_text, members(bits & ~ALL_DAYS))])
    values = members(bits)
    step = step_of(values)
    if star and step and bits == span(reader.low, reader.high, step):
        return "*" if step == 1 else f"*/{step}"
    if step > 1 and len(values) > 4:
        return f"{values[0]}-{values[-1]}/{step}"
    return ",".join(_ranges(bits))


def _weekday_term(term: int, reader: FieldReader) -> str:
    if term >= FINAL and "Ld" in reader.dialect.syntax:
        return f"L{term - FINAL}"
    return weekday_text(term, reader.names)


def _ranges(bits: int, names: tuple[str, ...] = ()) -> list[str]:
    items = []
    for stretch in stretches(members(bits)):
        words = [names[value] if names else str(value) for value in stretch]
        items += [f"{words[0]}-{words[-1]}"] if len(words) > 2 else words
    return items
