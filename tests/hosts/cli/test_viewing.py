import os
import socket

APP = """
@handler.task("0 9 * * *", timezone="Asia/Tokyo", keep_result=True)
def fetch(): return 7

@handler.task(after=fetch, name="発行")
def publish(): raise OSError("full")

@handler.on("github", "push")
def deploy(): ...
"""


def test_list(cli):
    cli.app(APP)
    cli("cronroute tick jobs --at 2026-06-01", 1)
    head, fetch, publish, deploy = cli("cronroute list jobs").stdout.splitlines()
    assert head.startswith("TASK    SCHEDULE   WHEN                   AFTER  NEXT RUN   ")
    assert fetch.startswith("fetch   0 9 * * *  At 09:00 (Asia/Tokyo)  -      ")
    assert fetch.endswith(" 09:00 JST  succeeded, Mon 2026-06-01 09:00 JST")
    assert publish.startswith("発行    -          After fetch            fetch  ")
    assert deploy.split() == ["deploy", "-", "On", "github", "push", "-", "-", "-"]
    fetch, publish, deploy = cli.json("cronroute list jobs")
    assert fetch["next_run"].endswith("T09:00:00+09:00")
    assert (fetch["last_run"]["result"], publish["after"], deploy["last_run"]) == (
        7,
        ["fetch"],
        None,
    )


def test_list_shows_every_form_of_schedule(cli):
    cli.app("""
        handler.task(["30 8 * * *", "0 17 * * *"], name="twice", timezone="Europe/Berlin")(print)
        handler.task("@every 90m", name="often")(print)
        handler.task("@at 2020-06-01T09:00", name="once")(print)
        handler.task("H H(0-7) * * *", name="h")(print)
    """)
    _, twice, often, once, hashed = cli("cronroute list jobs").stdout.splitlines()
    assert "30 8 * * *; 0 17 * * *  At 08:30 and 17:00 (Europe/Berlin)" in twice
    assert "@every 90m" in often and "Every 90 minutes" in often
    assert "Once, on June 1, 2020 at 09:00" in once and once.endswith("-")
    assert "44 7 * * *" in hashed and hashed.endswith("07:44 UTC")


def test_history_and_its_filters(cli):
    cli.app(APP)
    cli("cronroute tick jobs --at 2026-06-01", 1)
    cli("cronroute tick jobs --at 2026-06-02", 1)
    cli("cronroute fire jobs deploy")

    def found(options):
        return [
            (r["task"], r["scheduled_at"][5:10]) for r in cli.json(f"cronroute history {options}")
        ]

    assert found("jobs fetch") == [("fetch", "06-02"), ("fetch", "06-01")]
    assert found("jobs -n 1 fetch") == [("fetch", "06-02")]
    assert found("jobs --status FAILED --until 2026-06-02") == [("発行", "06-01")]
    assert found("jobs fetch --since 2026-06-02") == [("fetch", "06-02")]
    assert [task for task, _ in found("jobs --since '1h ago'")] == ["deploy"]
    assert [task for task, _ in found("jobs --source manual")] == ["deploy"]
    table = cli("cronroute history jobs").stdout
    replica = f"{socket.gethostname()}:{os.getpid()}"  # the column is wider than a short one
    assert f"deploy manual fire {replica} succeeded in" in " ".join(table.split())
    assert "OSError: full" in table
    assert "Did you mean 'fetch'?" in cli.refusal("cronroute history jobs fech")
    assert "one of succeeded" in cli.refusal("cronroute history jobs --status bad")
    assert "how long ago" in cli.refusal("cronroute history jobs --since soon")
    cli.app("")
    assert len(found("jobs fetch")) == 2  # a task that has been removed


def test_an_empty_history_names_its_store(cli):
    cli.app(APP)
    assert ".cronroute.db" in cli.refusal("cronroute history jobs", 0)
    assert cli.json("cronroute history jobs") == []


def test_list_shows_stored_schedules(cli):
    cli.app(APP + "handler.task(name='remind')(print)")
    for task, id in (("remind", "ann"), ("remind", "bob"), ("fetch", "ann")):
        cli(f"cronroute schedules put jobs {task} {id} @daily")
    _, fetch, *_, remind = cli("cronroute list jobs").stdout.splitlines()
    assert "At 09:00 (Asia/Tokyo); 1 stored schedule " in fetch
    assert "  2 stored schedules " in remind and "fired" not in remind
    cli("cronroute schedules delete jobs fetch ann")
    listed = cli.json("cronroute list jobs")
    assert [task["name"] for task in listed if task["has_stored_schedules"]] == ["remind"]
