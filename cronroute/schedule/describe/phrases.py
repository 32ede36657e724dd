"""The phrases of a description in one language, from cron-descriptor's catalogues."""

from __future__ import annotations

from functools import cache
from pathlib import Path

from cronroute.errors import MissingDependency, ValidationError
from cronroute.schedule.text import quote

try:
    import cron_descriptor  # type: ignore[import-untyped]
    from cron_descriptor.GetText import GetText  # type: ignore[import-untyped]
except ImportError as error:
    raise MissingDependency(
        "descriptions need the cron-descriptor package: pip install cron-descriptor"
    ) from error

_CATALOGUE_KEYS = {
    "at": "at {0}",
    "at minutes": "at {0} minutes past the hour",
    "at seconds": "at {0} seconds past the minute",
    "every hour": "every hour",
    "every minute": "every minute",
    "every second": "every second",
    "every n hours": "every {0} hours",
    "every n minutes": "every {0} minutes",
    "every n seconds": "every {0} seconds",
    "between": "between {0} and {1}",
    "through": ", {0} through {1}",
    "on days": ", on day {0} of the month",
    "between days": ", between day {0} and {1} of the month",
    "last day": ", on the last day of the month",
    "days before last": ", {0} days before the last day of the month",
    "last weekday": ", on the last weekday of the month",
    "first weekday": "first weekday",
    "nearest weekday": "weekday nearest day {0}",
    "on the": ", on the {0} of the month",
    "on the last": ", on the last {0} of the month",
    "only on": ", only on {0}",
    "or on": ", or on {0}",
    "only in": ", only in {0}",
    "1": "first",
    "2": "second",
    "3": "third",
    "4": "fourth",
    "5": "fifth",
}

# Where a catalogue lacks a phrase, or its phrase says something else.
_AMENDMENTS = {
    "de_DE": {"only in year": "nur {0}"},
    "en_US": {
        "number range": "{0} through {1}",
        "in minutes": "during minute {0} of the hour",
        "weekday nearest that": "on the weekday nearest {0}",
    },
    "es_MX": {"at": "a las {0}", "nearest weekday": "día hábil más próximo al {0}"},
    "fi_FI": {  # "viikonpäivä" is any day of the week
        "last weekday": "kuukauden viimeisenä arkipäivänä",
        "first weekday": "ensimmäinen arkipäivä",
        "nearest weekday": "{0}. päivää lähin arkipäivä",
    },
    "he_IL": {"nth": "{1} ה{0}", "2": "שני"},
    "ja_JP": {"only": "{0}のみ"},
    "kk_KZ": {  # these lack "before" and "working day"
        "days before last": "айдың соңғы күнінен {0} күн бұрын",
        "nearest weekday": "{0}-ші күнге ең жақын жұмыс күні",
    },
    "ko_KR": {"only": "{0}만"},
    "nb_NO": {"2": "andre", "4": "fjerde"},  # "sekund" is the unit of time
    "nl_NL": {"at": "om {0}"},
    "pt_PT": {"at": "às {0}"},
    "sk_SK": {"or on": "alebo {0}", "first weekday": "prvý pracovný deň"},  # not "weekend day"
    "sv_SE": {  # "veckodag" is any day of the week
        "last weekday": "på den sista vardagen i månaden",
        "first weekday": "första vardagen",
        "nearest weekday": "vardag som är närmast dag {0}",
    },
    "ta_IN": {"or on": "அல்லது {0} அன்று", "only": "{0} மட்டும்"},
    "th_TH": {"nth": "{1}{0}"},
    "vi_VN": {"nth": "{1} {0}"},  # ordinal first, the second Tuesday reads as the third Monday
}

# The singular of the word after the number in "days before last".
_ONE_DAY = {
    "cs": "den", "da": "dag", "de": "Tag", "el": "ημέρα", "en": "day", "es": "día", "fi": "päivä",
    "fr": "jour", "it": "giorno", "nb": "dag", "nl": "dag", "pl": "dzień", "pt": "dia", "ro": "zi",
    "ru": "день", "sk": "deň", "sl": "dan", "sv": "dag", "uk": "день",
}  # fmt: skip

_SEPARATORS = {"fa_IR": "، ", "ja_JP": "、", "th_TH": " "}
_OTHER_NAMES = {"c": "en", "posix": "en", "no": "nb"}


class Phrases:
    """One locale's wording. Nothing changes after loading, so threads can share it."""

    def __init__(self, code: str) -> None:
        catalogue = GetText(code)

        def phrase(key: str) -> str:
            return str(catalogue.trans.gettext(key)).lstrip(",،、 ")

        words = {name: phrase(key) for name, key in _CATALOGUE_KEYS.items()}
        amendments = _AMENDMENTS.get(code, {})
        words |= amendments
        # What the catalogues don't have is made from what they do.
        for name in ("at minutes", "at seconds"):
            words[f"{name} (1)"] = phrase(f"{_CATALOGUE_KEYS[name]} [singular]") or words[name]
        if one_day := _ONE_DAY.get(code[:2]):
            rest = words["days before last"].split(maxsplit=2)[2]
            words["days before last (1)"] = f"1 {one_day} {rest}"
        for name in ("or", "only"):  # the word alone, to go before a whole phrase
            words[name] = words[f"{name} on"].split()[0].removesuffix("{0}") + " {0}"
        words["weekday nearest that"] = words["on the"].format(
            words["nearest weekday"].format("({0})")
        )
        words["only in year"] = phrase(", only in year {0}") or words["only in"]
        words |= {"in minutes": words["at minutes"], "number range": "{0}-{1}", "nth": "{0} {1}"}
        self._words = words | amendments

        self.separator = _SEPARATORS.get(code, ", ")
        self._and = str(catalogue.trans.gettext(" and "))
        self.weekdays = [str(catalogue.day_name(day)) for day in range(7)]
        self.months = [str(catalogue.month_name(month)) for month in range(1, 13)]
        self.am_pm = str(catalogue.day_period(0)), str(catalogue.day_period(12))

    def __call__(self, name: str, *values: object) -> str:
        return self._words[name].format(*values)

    def counted(self, name: str, number: str) -> str:
        singular = self._words.get(f"{name} (1)") if number == "1" else None
        return (singular or self._words[name]).format(number)

    def listed(self, items: list[str]) -> str:
        """Like `a, b and c`, or `a, b, c, ..., z`."""
        if len(items) == 1 or items[-2] == "...":
            return self.separator.join(items)
        return self.separator.join(items[:-1]) + self._and + items[-1]


def phrases_for(locale: str) -> Phrases:
    """The phrases for "de", "de-DE", "de_DE.UTF-8" and so on; any region finds its language."""
    typed = locale.strip().lower() if isinstance(locale, str) else ""
    language, *rest = typed.partition(".")[0].partition("@")[0].replace("-", "_").split("_")
    language = _OTHER_NAMES.get(language, language)
    if language == "zh" and "hans" not in rest and {"hant", "hk", "mo"} & set(rest):
        rest = ["tw"]
    choices = [code for code in _codes() if code.partition("_")[0] == language]
    if not choices:
        raise ValidationError(
            f"unknown locale {quote(locale)}: choose one of {', '.join(_codes())}, "
            "or its language alone, like 'de'"
        )
    exact = [code for code in choices if code.partition("_")[2].lower() in rest[:1]]
    return _load((exact or choices)[0])


_load = cache(Phrases)


@cache
def _codes() -> list[str]:
    return sorted(file.stem for file in Path(cron_descriptor.__file__).parent.glob("locale/*.mo"))
