import shlex

import pytest

TASKS = """
@handler.task("0 * * * *")
def fetch(): ...

@handler.task("0 6 * * *", after=fetch)
def report(): ...

@handler.task("30 2 * * *", timezone="Europe/Berlin")
def backup(): ...

@handler.task(after=backup)
def verify(): ...
"""


def problems(sh, *triggers, code=1):
    options = " ".join(f"--cron {shlex.quote(trigger)}" for trigger in triggers)
    found = sh.json(f"cronroute check jobs {options}", code)
    assert found["ok"] == (code == 0)
    return found["problems"]


def test_a_sound_app(sh):
    sh.app(TASKS)
    assert sh("cronroute check jobs").stdout == "OK: 4 tasks.\n"
    assert problems(sh, "@hourly", "TZ=Europe/Berlin 30 2 * * *", code=0) == []


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("", "has no tasks"),
        ("handler.task(name='a', after='a')(print)", "cycle"),
        ("handler.task(name='a', after='gone')(print)", "no task named 'gone'"),
        ("handler.task('61 * * * *')(print)", "jobs.py:4: Invalid cron"),
        ("1 / 0", "ZeroDivisionError"),
    ],
)
def test_a_broken_app_fails(sh, source, cause):
    sh.app(source)
    (problem,) = problems(sh)
    assert cause in problem


def test_names_the_tasks_that_triggers_never_run(sh):
    sh.app(TASKS)
    unrouted, backup, verify = problems(sh, "@hourly", "30 2 * * *")
    assert "'backup' is spelled the same" in unrouted
    assert backup == "'backup' (CRON_TZ=Europe/Berlin 30 2 * * *) would never run."
    assert verify.startswith("'verify'")
    # The tick of `fetch` is the one that runs `report`.
    fetch, report = problems(sh, "0 6 * * *", "TZ=Europe/Berlin 30 2 * * *")
    assert report == "'report' (0 6 * * *) would never run."
    assert fetch.startswith("'fetch'")


@pytest.mark.parametrize("dialect", ["crontab", "aws"])
def test_proposed_triggers_pass_the_check_and_a_missing_one_fails_it(sh, dialect):
    sh.app(TASKS)
    done = sh(f"cronroute triggers jobs --dialect {dialect}")
    driven_by = done.stderr.partition("Give the handler ")[2].rstrip(".\n")
    sh.app(f"handler = CronHandler({driven_by})" + TASKS)
    assert sh(f"cronroute triggers jobs --dialect {dialect}").stderr == ""
    options = [f"--cron {shlex.quote(line)}" for line in done.stdout.splitlines()]
    check = f"cronroute check jobs --dialect {dialect}"
    assert sh(f"{check} {' '.join(options)}").stdout.startswith("OK: 4 tasks on")
    assert "not among the triggers" in sh(f"{check} {' '.join(options[1:])}", 1).stdout


def test_lists_intervals_one_offs_and_hashed_times(sh):
    tasks = """
handler.task("30 8 * * *; 0 17 * * *", name="twice")(print)
handler.task("@every 90m", name="often")(print)
handler.task("@at 2099-06-01T09:10", name="once")(print)
handler.task("H H(0-7) * * *", name="h")(print)
"""
    sh.app(tasks)
    twice, once = problems(sh, "30 8 * * *", "@every 90m", "44 7 * * *")
    assert "'twice'" in twice and twice.endswith("17:00 UTC.")
    assert once == "'once' (@at 2099-06-01T09:10) would never run."
    assert "can't have an H" in sh.refusal("cronroute check jobs --cron 'H * * * *'")
    proposed = sh.json("cronroute triggers jobs")
    sh.app(f"handler = CronHandler(driven_by={proposed['driven_by']})" + tasks)
    assert problems(sh, *proposed["triggers"], code=0) == []


def test_a_trigger_for_summer_alone_misses_the_winter(sh):
    sh.app("handler = CronHandler(driven_by=['0 * * * *', '30 0 * * *', '30 1 * * *'])" + TASKS)
    driver, backup, _ = problems(sh, "@hourly", "30 0 * * *")
    assert "'30 1 * * *'" in driver
    assert "would miss runs, such as" in backup
    assert backup.endswith("01:30 UTC.")


def test_triggers_helps_a_handler_whose_drivers_fall_short(sh):
    sh.app("handler = CronHandler(driven_by=['@hourly'])" + TASKS)
    assert "`cronroute triggers` proposes" in problems(sh)[0]
    assert sh.json("cronroute triggers jobs -n 1")["driven_by"] == ["*/30 * * * *"]
