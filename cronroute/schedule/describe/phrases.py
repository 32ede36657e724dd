"""The words of one language: its file in locales/, with names, plurals and dates from babel."""

from __future__ import annotations

import tomllib
from collections.abc import Sequence
from datetime import date
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from cronroute.errors import MissingDependency, ValidationError
from cronroute.schedule.bits import step_of, stretches
from cronroute.schedule.text import quote

if TYPE_CHECKING:
    from babel import Locale

ELLIPSIS = "..."
MOST_IN_A_ROW = 3  # more neighbours than this are given as a range
_MOST_NUMBERS = 12  # a longer series is cut to "1, 3, 5, ..., 31"

_FOLDER = Path(__file__).with_name("locales")
_LANGUAGE_ALIASES = {"c": "en", "posix": "en", "no": "nb"}
_PLURAL_CATEGORIES = frozenset({"one", "two", "few", "many"})


class Phrases:
    """One locale's wording. locales/en.toml explains each phrase. Threads can share it."""

    def __init__(self, code: str) -> None:
        self._code = code
        self._phrases: dict[str, Any] = {}
        name_lists: dict[str, Any] = {}
        # "es_MX" holds only what differs from "es".
        for stem in dict.fromkeys(["defaults", code.partition("_")[0], code]):
            self._phrases |= tomllib.loads((_FOLDER / f"{stem}.toml").read_text("utf-8"))
            name_lists |= self._phrases.pop("names", {})
        self.names = {key: self._name_list(key, name_lists) for key in name_lists}
        self.separator: str = self._phrases["separator"]
        self._each_month: str = self._phrases["each_month"]
        # The same few ordinals and intervals come up in most descriptions.
        self.counted = lru_cache(1024)(self._counted)

    def __call__(self, key: str, *values: object, number: int = 0, month: str = "") -> str:
        """The phrase `key` with `values` in it, in the form that agrees with `number`.

        `month` takes the place of "of the month".
        """
        phrase = self._phrases[key]
        if type(phrase) is dict:
            phrase = phrase.get(str(number)) or self._plural_form(phrase, number)
        text: str = phrase.format(*values, month=month or self._each_month)
        return text

    def __contains__(self, key: str) -> bool:
        return key in self._phrases

    def _counted(self, key: str, number: int, month: str = "") -> str:
        """A phrase whose only value is the number it agrees with, like "every 5 minutes"."""
        return self(key, number, number=number, month=month)

    def listed(self, items: Sequence[str]) -> str:
        """Like "a, b and c", or "a, b, c, ..., z"."""
        if len(items) == 1:
            return items[0]
        comma: str = self._phrases["comma"]
        if items[-2] == ELLIPSIS:
            return comma.join(items)
        last = self._phrases["last_comma" if len(items) > 2 and "last_comma" in self else "and"]
        return f"{comma.join(items[:-1])}{last}{items[-1]}"

    def nth(self, index: int, weekday: int) -> str:
        """The word for first (index 0) to fifth, or last (-1), in the weekday's gender."""
        word: str = self._phrases["nth"][self._phrases["weekday_genders"][weekday]][index]
        return word

    def full_date(self, day: date) -> str:
        """Like "June 1, 2027"."""
        if "full_date" in self:
            month = self.names["month"][day.month - 1]
            return self("full_date", month, day.day, day.year, self.counted("ordinal", day.day))
        from babel.dates import format_date

        return format_date(day, "long", self._babel)

    def _plural_form(self, forms: dict[str, str], number: int) -> str:
        if _PLURAL_CATEGORIES.isdisjoint(forms):
            return forms["other"]
        return forms.get(self._babel.plural_form(number), forms["other"])

    def _name_list(self, key: str, name_lists: dict[str, Any]) -> list[str]:
        """The list itself, the list that it borrows, or babel's names in the form it asks for."""
        source = name_lists[key]
        if isinstance(source, list):
            return source
        if source in name_lists:
            return self._name_list(source, name_lists)
        if key == "half_day":
            return [self._babel.day_periods[source]["abbreviated"][half] for half in ("am", "pm")]
        if key.endswith("month"):
            return [self._babel.months[source]["wide"][month] for month in range(1, 13)]
        # babel counts from Monday, and cron from Sunday.
        return [self._babel.days[source]["wide"][(day - 1) % 7] for day in range(7)]

    @cached_property
    def _babel(self) -> Locale:
        try:
            from babel import Locale
        except ImportError as error:
            raise MissingDependency(
                'Languages other than English need babel, from the "locales" extra: '
                'pip install ".[locales]"'
            ) from error
        return Locale.parse(self._code)


def phrases_for(locale: str) -> Phrases:
    """The phrases for "de", "de-DE", "de_DE.UTF-8" and so on. Any region finds its language."""
    typed = locale.strip().lower() if isinstance(locale, str) else ""
    language, *rest = typed.partition(".")[0].partition("@")[0].replace("-", "_").split("_")
    language = _LANGUAGE_ALIASES.get(language, language)
    if language == "zh" and "hans" not in rest and {"hant", "hk", "mo"} & set(rest):
        rest = ["tw"]
    for code in ("_".join([language, *map(str.upper, rest[:1])]), language):
        if code in locale_codes():
            return _load(code)
    raise ValidationError(
        f"unknown locale {quote(locale)}: choose one of {', '.join(locale_codes())}"
    )


_load = cache(Phrases)


@cache
def locale_codes() -> list[str]:
    """Every locale that has a file."""
    return sorted(file.stem for file in _FOLDER.glob("*.toml") if file.stem != "defaults")


def list_numbers(values: Sequence[int], say: Phrases, form: str) -> str:
    """Like "1, 2 and 10 through 15". `form` is a phrase for each number, such as "ordinal"."""
    if len(values) <= MOST_IN_A_ROW:
        return say.listed([say.counted(form, value) for value in values])
    word = partial(say.counted, form)
    if len(values) > _MOST_NUMBERS and step_of(values) > 1:
        return say.listed(shorten(list(map(word, values))))
    items: list[str] = []
    for stretch in stretches(values):
        if len(stretch) > MOST_IN_A_ROW:
            items.append(say("number_range", word(stretch[0]), word(stretch[-1])))
        else:
            items += map(word, stretch)
    return say.listed(items)


def shorten(series: list[str]) -> list[str]:
    """Enough of an even series to see its step and its end."""
    return [*series[:3], ELLIPSIS, series[-1]]
