import pytest

APP = """
@handler.task("0 * * * *")
def fetch():
    assert "BROKEN" not in os.environ, "no orders"

@handler.task(after=fetch)
def publish(): ...

@handler.task()
def remind(ctx): print("reminding", ctx.schedule_id, ctx.trigger.payload)
"""
TICK = "cronroute tick jobs --cron @hourly"


def test_pause_and_resume(sh):
    sh.app(APP)
    said = sh("cronroute pause jobs fetch --reason 'the API is down'").stdout
    assert said == f"Paused 'fetch' in SQLiteStore('{sh.folder}/.cronroute.db').\n"
    assert sh.outcomes(TICK) == {"fetch": "skipped", "publish": "skipped"}
    _, fetch, publish, _ = sh("cronroute list jobs").stdout.splitlines()
    assert "  paused  " in fetch and fetch.endswith("UTC: the API is down")
    assert "API" not in publish
    fetch, publish, _ = sh.json("cronroute list jobs")
    assert (fetch["paused"]["reason"], publish["paused"]) == ("the API is down", None)
    assert "'fetch' is paused, since" in sh("cronroute health jobs").stdout
    assert sh.json("cronroute resume jobs fetch")["paused"] is False
    assert sh("cronroute resume jobs fetch").stdout.startswith("Found no pause on 'fetch' in")
    assert "PAUSED" not in sh("cronroute list jobs").stdout


def test_health_exits_1_with_the_problems(sh):
    sh.app(APP)
    assert sh("cronroute health jobs").stdout.startswith("OK: 3 tasks in SQLiteStore(")
    sh(TICK, 1, BROKEN="1")
    _, row = sh("cronroute health jobs", 1).stdout.splitlines()
    assert row.startswith("fetch  failing  ") and row.endswith("AssertionError: no orders")
    found = sh.json("cronroute health jobs", 1)
    (problem,) = found["problems"]
    assert (found["ok"], problem["task"], problem["kind"]) == (False, "fetch", "failing")
    assert sh.json("cronroute health jobs --task remind --task publish")["ok"]
    sh(f"cronroute rerun jobs fetch {problem['since']}")
    assert sh.json("cronroute health jobs") == {
        "ok": True,
        "problems": [],
        "paused": {},
        "running": [],
    }


def test_health_fails_when_the_store_is_unusable(sh):
    sh.app(APP)
    sh.write("cron.db", "not a database, but long enough to be read as one")
    found = sh.json("cronroute health jobs --store cron.db", 1)
    assert not found["ok"] and "cron.db" in found["error"]


def test_forget_deletes_only_a_task_that_is_gone(sh):
    sh.app(APP)
    sh(TICK)
    assert "Remove it from every replica" in sh.refusal("cronroute forget jobs publish")
    assert "nothing of a task named 'pubish'" in sh.refusal("cronroute forget jobs pubish")
    sh.app(APP.replace("@handler.task(after=fetch)", ""))
    assert sh.json("cronroute forget jobs publish")["forgotten"]
    assert sh.outcomes("cronroute history jobs") == {"fetch": "succeeded"}


def test_stored_schedules(sh):
    sh.app(APP)
    put = "cronroute schedules put jobs remind"
    shown = sh(f"""{put} ann "0 9 * * MON" -z Europe/Berlin --payload '{{"to": 7}}'""").stdout
    assert "ann  0 9 * * MON  At 09:00 on Mondays (Europe/Berlin)  Mon " in shown
    once = sh.json(f"{put} bob 2099-06-01 9:00 -z Asia/Tokyo")
    assert once["next_run"] == "2099-06-01T09:00:00+09:00"
    assert (
        "the schedule 'ann' of 'remind'"
        in sh("cronroute pause jobs remind --schedule-id ann").stdout
    )
    listed = sh.json("cronroute schedules list jobs remind")
    assert [(each["id"], each["payload"], each["paused"]) for each in listed] == [
        ("ann", {"to": 7}, True),
        ("bob", None, False),
    ]
    assert "--after 'ann'" in sh("cronroute schedules list jobs remind -n 1").stderr
    assert sh.json("cronroute schedules list jobs remind --after ann") == [once]
    sh("cronroute pause jobs remind")
    assert "is paused too" in sh("cronroute resume jobs remind --schedule-id ann").stderr
    sh("cronroute resume jobs remind")
    assert not sh.json("cronroute schedules list jobs remind")[0]["paused"]
    done = sh("cronroute rerun jobs remind 2026-06-01 --schedule-id ann")
    assert "reminding ann {'to': 7}\n" in done.stdout and "09:00 CEST" in done.stdout
    (run,) = sh.json("cronroute history jobs remind --schedule-id ann")
    assert (run["schedule_id"], run["scheduled_at"]) == ("ann", "2026-06-01T07:00:00+00:00")
    assert sh.json("cronroute schedules delete jobs remind ann")["deleted"]
    assert sh.json("cronroute schedules list jobs remind") == [once]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("pause jobs fech", "Did you mean 'fetch'?"),
        ("resume jobs fech", "Did you mean 'fetch'?"),
        ("health jobs --task fech", "Did you mean 'fetch'?"),
        ("health jobs --grace soon", "not a duration"),
        ("pause jobs fetch --store none", "keeps no pauses"),
        ("pause jobs remind --schedule-id ann", "'ann'"),
        ("history jobs --schedule-id ann", "needs the name of its task"),
        ("history jobs remind --schedule-id ann", "no stored schedule 'ann'"),
        ("schedules", "See `cronroute schedules --help`"),
        ("schedules delete jobs remind ann", "no stored schedule 'ann'"),
        ("schedules put jobs remind ann '61 * * * *'", "minute field"),
        ("schedules put jobs remind ann 0 9 * * *", "The shell replaced"),
        ("schedules put jobs remind ann @daily -z Berlin", "Europe/Berlin"),
        ("schedules put jobs remind ann 2020-01-01T09:00", "no run left"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_nothing(sh, line, cause):
    sh.app(APP)
    assert cause in sh.refusal(f"cronroute {line}")
    assert sh.stored_rows() == {}
