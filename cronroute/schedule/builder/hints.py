"""The call to show someone who guessed a step that doesn't exist, or that belongs elsewhere."""

# The first entry with a word that is part of the guessed name wins.
_HINTS = {
    "zone tz utc": "cron().every().day().at(9).in_timezone('Europe/Berlin')",
    "hash random jitter stagger spread": "cron().every().hour().spread()",
    "other biweek fortnight altern": "cron().every(2).weeks().starting('2027-01-04T09:00')",
    "night": "cron().every().hour().between(22, 6).on_weekdays()",
    "quarter": "cron().every().quarter()",
    "year annual": "cron().every().year().on().day(25).in_months('december')",
    "before minus": "cron().on().days_before_end(3)",
    "first business workday": "cron().on().day(1), or cron().on().first_weekday()",
    "last end_of month_end": "cron().on().last_day(), or with dates cron().on().day(15, 'last')",
    "weekday weekend": "cron().every().weekday(), or cron().every(5).minutes().on_weekdays()",
    "monday tuesday wednesday thursday friday saturday sunday": (
        "cron().every().monday().thursday().at(9), cron().every().hour().on_days('monday'), or "
        "cron().every(2).weeks().on().monday().starting('2027-01-04')"
    ),
    "start from since until during between": (
        "cron().every(30).minutes().between('9:30', '16:00'), or "
        "cron().every(90).minutes().starting('2027-01-04T09:00')"
    ),
    "once date": "cron().once('2027-06-01T09:00')",
    "twice times": "cron().every().day().at('8:30', '17:00')",
    "month": "cron().every().month().on().day(15), or cron().every(2).months()",
    "week": "cron().every().week().on().monday()",
    "hour": "cron().every().hour(), or cron().every(5).hours()",
    "minute past offset": "cron().every().minute(), or cron().every(15).minutes().at_minute(5)",
    "second third fourth": "cron().every(30).seconds(), or cron().on().nth(2, 'tuesday')",
    "daily day": "cron().every().day(), or cron().on().day(1, 15, 'last')",
}
_WHOLE_NAMES = {
    "at": "cron().every().day().at('8:30', '17:00'), or cron().every().hour().at_minute(30)",
    "on": "cron().on().day(4).in_months('july').at(9), or cron().every().hour().on_days('monday')",
}


def hint_for(guess: str, steps: list[str]) -> str:
    """A sentence that shows the likely call, or "" if there is none. `steps` can come next."""
    for step in steps:
        if step.removesuffix("s") == guess.removesuffix("s"):
            return f" Write {step}()."
    found = (call for words, call in _HINTS.items() if any(w in guess for w in words.split()))
    call = _WHOLE_NAMES.get(guess) or next(found, "")
    return call and f" For example: {call}."
