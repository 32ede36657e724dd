import json
import signal
import time
from datetime import UTC, datetime
from itertools import takewhile

import pytest

from tests.servers import wait_until

SHOP = """
print("importing")

@handler.task("0 * * * *", keep_result=True)
async def fetch(ctx):
    print("fetching")
    ctx.log.info("from the log")
    subprocess.run(["echo", "from a child"])
    return ctx.trigger.payload

@handler.task(after=fetch, keep_result=True)
def publish():
    return object()

@handler.task("30 2 * * MON-FRI", timezone="Europe/Berlin", isolate=True)
def backup():
    print("backing up")
    raise OSError("disk full")
"""
WAITS = """
@handler.task("* * * * * *")
{}def slow(ctx):
    pathlib.Path("began").touch()
    while not os.path.exists("go"):
        {}
"""
ASYNC = WAITS.format("async ", "await asyncio.sleep(0.01)")
THREAD = WAITS.format("", "time.sleep(0.01)")
BLOCKING = WAITS.format("async ", "time.sleep(0.01)")


def start_run(cli, options=""):
    """Start `run` with its clock up to a second ahead, so that its first instant comes soon."""
    cli.write(
        "hurry.py",
        """
        import time
        real_time, ahead = time.time, (0.85 - time.time()) % 1
        time.time = lambda: real_time() + ahead
        """,
    )
    return cli.start(f"cronroute run jobs --env hurry {options}")


def times(runs):
    return {run["scheduled_at"] for run in runs}


def test_a_tick_prints_a_table_and_runs_once(cli):
    cli.app(SHOP)
    line = "cronroute tick jobs --cron @hourly --at 2026-06-01T09:41"
    done = cli(line)
    assert "Mon 2026-06-01 09:00 UTC  publish  succeeded in" in done.stdout
    assert "INFO 'fetch': from the log" in done.stderr
    assert "fetch    skipped: it has already run" in cli(line).stdout
    assert "Nothing was due." in cli("cronroute tick jobs --at 2026-06-01T09:41").stdout


def test_json_is_alone_on_stdout(sh):
    sh.app(SHOP)
    done = sh("""cronroute fire jobs fetch --payload '{"id": 7}' --json""")
    assert [run["result"] for run in json.loads(done.stdout)] == [{"id": 7}, None]
    assert "importing\nfetching\n" in done.stderr
    assert "from a child" in done.stderr
    (run,) = sh.json("cronroute fire jobs backup", 1)
    assert (run["status"], run["reason"]) == ("failed", "OSError: disk full")


def test_a_result_is_printed_only_if_the_task_keeps_it(cli):
    cli.app("""
        @handler.task("* * * * * *")
        def sign_in(): return {"token": "hunter2"}

        @handler.task(after=sign_in, keep_result=True)
        def count(ctx): return len(ctx.results["sign_in"]["token"])
    """)
    process = start_run(cli, "--json --store none")
    for line in ("fire jobs sign_in", "tick jobs --cron '* * * * * *'", "history jobs"):
        results = {(run["task"], run["result"]) for run in cli.json(f"cronroute {line}")}
        assert results == {("sign_in", None), ("count", 7)}
    process.wait_for('"result": 7')
    assert "hunter2" not in process.text()


def test_fire_can_run_the_dependencies_first(cli):
    cli.app(SHOP.replace("publish():\n    return object()", "publish(ctx): ctx.results['fetch']"))
    assert cli.outcomes("cronroute fire jobs publish", 1) == {"publish": "failed"}
    ran = cli.outcomes("cronroute fire jobs publish --upstream")
    assert ran == {"fetch": "succeeded", "publish": "succeeded"}


def test_quiet_prints_only_what_goes_wrong(cli):
    cli.app("@handler.task('0 * * * *')\ndef report(ctx):\n ctx.log.info('hi'); os.environ['KEY']")
    done = cli("cronroute tick jobs -q --at 2026-06-01T09:00", KEY="set")
    assert done.stdout + done.stderr == ""
    done = cli("cronroute tick jobs -q --at 2026-06-01T10:00", 1)
    assert "failed" in done.stdout
    assert 'jobs.py", line 6, in report' in done.stderr
    cli("cronroute tick jobs -q --at 2026-06-01T10:00", 1, KEY="set")  # a retry changes nothing


@pytest.mark.parametrize(
    "options",
    [
        "--at 2026-06-01T00:30:40Z",
        "--at 2026-06-01T02:30 -z Europe/Berlin",
        "--at 2026-06-01T02:50 --cron 'CRON_TZ=Europe/Berlin 30 2 * * 1-5'",
        "--at 2026-06-01T02:50 --cron 'cron(30 2 ? * 2-6 *)' --dialect aws -z Europe/Berlin",
        "--kubernetes-job shop-backup-29671230",
    ],
)
def test_finds_the_scheduled_instant(cli, options):
    cli.app(SHOP)
    (run,) = cli.json(f"cronroute tick jobs {options}", 1)
    assert (run["task"], run["scheduled_at"]) == ("backup", "2026-06-01T00:30:00+00:00")


@pytest.mark.parametrize("job", ["by-hand", "shop-20260601", "shop-99999999", "shop-1780273800"])
def test_a_job_made_by_hand_is_a_tick_for_now(cli, job):
    cli.app("handler.task('* * * * * *', name='beat')(lambda: None)")
    before = int(time.time())
    done = cli(f"cronroute tick jobs --cron '* * * * * *' --kubernetes-job {job} --json")
    (at,) = times(json.loads(done.stdout))
    assert before <= datetime.fromisoformat(at).timestamp() <= time.time() + 1
    assert "is for now" in done.stderr


def test_a_tick_belongs_to_the_time_before_the_app_is_imported(cli):
    cli.app("""
        imported = time.time()
        time.sleep(0.01)
        @handler.task('* * * * *', keep_result=True)
        def beat(ctx): return ctx.trigger.at.timestamp() < imported
    """)
    assert cli.json("cronroute tick jobs")[0]["result"] is True


def test_a_future_tick_needs_to_leave_no_record(cli):
    cli.app(SHOP.replace('print("importing")', ""))
    line = f"cronroute tick jobs --at {datetime.now(UTC).year + 1}-01-01T09:00"
    assert "in the future" in cli.refusal(line)
    assert cli.outcomes(f"{line} --store none")["fetch"] == "succeeded"


def test_a_future_tick_does_not_use_up_an_instant_in_a_locks_store(cli, tmp_path):
    cli.write(
        "locked.py",
        """
        from cronroute import CronHandler, Task, with_lock
        from cronroute.stores import SQLiteStore
        lock = with_lock(SQLiteStore("lock.db"))
        handler = CronHandler({"a": Task(print, "* * * * *", middleware=[lock])})
        """,
    )
    line = f"cronroute tick locked --store none --at {datetime.now(UTC).year + 1}-01-01T09:00"
    assert "in the future" in cli.refusal(line)
    assert not list(tmp_path.rglob("lock.db"))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("tick jobs --cron 0 * * * *", "the shell split the expression"),
        ("tick --cron 0 * * * * jobs", "the shell split the expression"),
        ("tick jobs --cron ''", "--cron is empty"),
        ("tick jobs --cron @daily --cron @hourly", "give --cron once"),
        ("tick jobs --cron 'H * * * *'", "--cron can't have an H"),
        ("tick jobs --cron @daily", "No task has the schedule"),
        ("tick jobs --cron '30 2 * * 1-5'", "--dialect and --timezone"),
        ("tick jobs --kubernetes-job '$(JOB)'", "no Job's name"),
        ("tick jobs --at 2026-06-01 --kubernetes-job a", "not allowed with"),
        ("fire jobs fech", "Did you mean 'fetch'?"),
        ("fire jobs fetch --payload {id:7}", "not JSON"),
        ("run jobs --grace soon", "not a duration"),
    ],
)
def test_a_mistake_gets_one_line(cli, line, cause):
    cli.app(SHOP.replace('print("importing")', ""))
    assert cause in cli.refusal(f"cronroute {line}")


def test_terminal_codes_stay_text(cli):
    cli.app(r"""
        @handler.task("0 * * * *", name="a\x1b[2Jb\nforged")
        def evil(ctx):
            ctx.log.warning("\x1b]0;title\x07\nforged")
            raise OSError("\x9b31m\u202e\nforged")
    """)
    lines = "tick jobs --at 2026-06-01", "list jobs", "history jobs", "check jobs --cron @daily"
    lines = *lines, "history jobs --json", "list '\x1b[2J.py'"
    for line, code in zip(lines, (1, 0, 0, 1, 0, 2), strict=True):
        done = cli(f"cronroute {line}", code)
        text = done.stdout + done.stderr
        assert "[2J" in text
        assert all(row.isprintable() and not row.startswith("forged") for row in text.split("\n"))


def test_a_closed_pipe_leaves_the_exit_code_to_the_tasks(sh):
    sh.app("""
        import select
        @handler.task
        def fail():
            watch = select.poll()
            watch.register(1, select.POLLERR)
            watch.poll()
            raise OSError
    """)
    assert "BrokenPipe" not in sh("cronroute fire jobs fail | true", 1).stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("app", [ASYNC, THREAD, BLOCKING], ids=["async", "thread", "blocking"])
def test_run_drains_and_exits_0(cli, app, number):
    cli.app(app)
    process = start_run(cli)
    cli.wait_for_file("began")
    process.send_signal(number)
    process.wait_for("giving running tasks 25 s to finish")
    cli.write("go")
    assert process.wait() == 0
    first, *rest = process.text().splitlines()
    assert first.endswith(f"serving 1 task with SQLiteStore('{cli.folder}/.cronroute.db')")
    assert any("INFO 'slow' (" in line and ") succeeded in" in line for line in rest)
    assert rest[-1].endswith("INFO stopped")
    assert cli.json("cronroute history jobs")[-1]["status"] == "succeeded"


@pytest.mark.parametrize("app", [ASYNC, THREAD], ids=["async", "thread"])
def test_run_cancels_and_records_after_the_grace(cli, app):
    cli.app(app)
    process = start_run(cli, "--grace 50ms")
    cli.wait_for_file("began")
    process.terminate()
    assert process.wait() == 0
    assert cli.json("cronroute history jobs")[-1]["status"] == "cancelled"


@pytest.mark.parametrize("app", [ASYNC, THREAD, BLOCKING], ids=["async", "thread", "blocking"])
def test_a_second_signal_stops_at_once(cli, app):
    cli.app(app)
    process = start_run(cli, "--grace 1h")
    cli.wait_for_file("began")
    process.terminate()
    process.wait_for("a second signal")
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    assert "Traceback" not in process.text()


def test_signals_that_come_together_count_as_one(cli):
    cli.app(ASYNC)
    process = start_run(cli)
    cli.wait_for_file("began")
    for number in (signal.SIGSTOP, signal.SIGTERM, signal.SIGINT, signal.SIGCONT):
        process.send_signal(number)
    process.wait_for("a second signal")
    cli.write("go")
    assert process.wait() == 0


def test_a_signal_during_the_import_stops_run(sh):
    # Python handles a signal that comes just before a sleep only when that sleep ends.
    sh.app("pathlib.Path('began').touch(); [time.sleep(0.1) for _ in range(6000)]")
    process = sh.start("cronroute run jobs")
    sh.wait_for_file("began")
    process.terminate()
    assert (process.wait(), process.text()) == (0, "")


@pytest.mark.parametrize("line", ["tick jobs --cron '* * * * * *'", "fire jobs slow"])
@pytest.mark.parametrize(
    "app",
    [ASYNC, THREAD, THREAD.replace('*")', '*", isolate=True)')],
    ids=["async", "thread", "isolated"],
)
def test_a_signal_cancels_and_records_a_tick_or_a_fire(cli, app, line):
    cli.app(app)
    process = cli.start(f"cronroute {line}")
    cli.wait_for_file("began")
    process.terminate()
    assert process.wait() == 143
    assert "cancelled" in process.text()
    assert cli.outcomes("cronroute history jobs") == {"slow": "cancelled"}


@pytest.mark.parametrize(
    ("app", "line", "signals", "status"),
    [
        (THREAD, "run jobs --grace 0", 1, "cancelled"),
        (THREAD, "run jobs --grace 1h", 2, "cancelled"),
        (THREAD, "tick jobs --cron '* * * * * *'", 1, "cancelled"),
        (BLOCKING, "run jobs", 2, "lost"),
        (BLOCKING, "tick jobs --cron '* * * * * *'", 2, "lost"),
    ],
    ids=["run", "forced run", "tick", "forced blocked run", "forced blocked tick"],
)
def test_a_task_that_was_cut_short_does_not_hold_up_its_successor(cli, app, line, signals, status):
    cli.app(app)
    process = cli.start(f"cronroute {line}")
    cli.wait_for_file("began")
    process.terminate()
    if signals == 2:
        process.wait_for("a second signal")
        process.terminate()
    process.wait()
    ended = time.time()
    cli.write("go")
    successor = cli.start("cronroute run jobs")
    successor.wait_for(") succeeded in")
    *later, cut_short = cli.json("cronroute history jobs -n 1000")
    assert cut_short["status"] == status
    before_it_ran = takewhile(lambda run: run["status"] != "succeeded", reversed(later))
    skipped = [run["scheduled_at"] for run in before_it_ran if run["status"] == "skipped"]
    assert [at for at in skipped if datetime.fromisoformat(at).timestamp() > ended + 2] == []


def test_fire_fails_while_the_task_runs_elsewhere(cli):
    cli.app(ASYNC)
    cli.start("cronroute fire jobs slow")
    cli.wait_for_file("began")
    assert cli.outcomes("cronroute fire jobs slow", 1) == {"slow": "skipped"}


def test_a_kubernetes_retry_waits_for_the_pod_that_has_the_run(cli):
    cli.app(THREAD.replace("* * * * * *", "0 * * * *") + "    raise OSError('disk full')")
    line = "cronroute tick jobs --cron @hourly --kubernetes-job shop-29671200"
    cli.start(line)
    cli.wait_for_file("began")
    assert cli.outcomes("cronroute tick jobs --at 2026-06-01") == {"slow": "skipped"}
    retry = cli.start(line)
    retry.wait_for("waiting for 'slow'")
    cli.write("go")
    assert retry.wait() == 1
    assert "disk full" in retry.out.read_text()


@pytest.mark.parametrize(("idempotent", "code"), [(False, 1), (True, 0)])
def test_a_kubernetes_retry_reports_or_repeats_the_run_of_a_killed_pod(cli, idempotent, code):
    options = f"middleware=[with_lock(handler.store, ttl=2)], idempotent={idempotent}"
    store = "from cronroute import with_lock, stores; handler.store = stores.SQLiteStore('a.db')"
    cli.app(store + THREAD.replace('"* * * * * *"', f'"* * * * *", {options}'))
    line = f"cronroute tick jobs --cron '* * * * *' --kubernetes-job shop-{int(time.time()) // 60}"
    pod = cli.start(line)
    cli.wait_for_file("began")
    retry = cli.start(line)
    retry.wait_for("waiting for 'slow'")
    pod.kill()
    pod.wait()
    cli.write("go")
    assert retry.wait() == code
    assert ("succeeded" if idempotent else "lost") in retry.out.read_text()


def test_a_kubernetes_retry_resumes_a_run_that_was_between_attempts(cli):
    cli.app("""
        from cronroute import stores, with_lock, with_retry
        handler.store = stores.SQLiteStore("cron.db")
        middleware = [with_lock(handler.store, ttl=2), with_retry(delay=4, jitter=False)]

        @handler.task("0 * * * *", middleware=middleware)
        def flaky(ctx): assert ctx.attempt == 2
    """)
    line = f"cronroute tick jobs --cron @hourly --kubernetes-job shop-{int(time.time()) // 60}"
    pod = cli.start(line)
    wait_until(lambda: "RETRY AT" in cli("cronroute history jobs").stdout, "the first attempt")
    pod.kill()
    pod.wait()
    (run,) = cli.json(line)
    assert (run["status"], run["attempts"]) == ("succeeded", 2)


TIMES_OUT = "from cronroute import with_timeout" + THREAD.replace(
    '"* * * * * *"', '"0 * * * *", middleware=[with_timeout("50ms")]'
)


@pytest.mark.parametrize(
    "line", ["tick jobs --cron @hourly", "fire jobs slow", "rerun jobs slow 2026-06-01T09:00"]
)
def test_it_waits_for_a_sync_task_that_outlived_its_timeout(cli, line):
    cli.app(TIMES_OUT + "    print('committed')")
    process = cli.start(f"cronroute {line}")
    process.wait_for("waiting up to 25 s")
    cli.write("go")
    assert process.wait() == 1
    assert "committed" in process.text()
    assert cli.outcomes("cronroute history jobs") == {"slow": "succeeded"}


def test_a_signal_ends_that_wait(sh):
    sh.app(TIMES_OUT)
    process = sh.start("cronroute fire jobs slow --grace 1h")
    process.wait_for("waiting up to")
    process.terminate()
    assert process.wait() == 143


def test_it_waits_no_longer_than_the_grace(sh):
    sh.app(TIMES_OUT)
    assert sh.outcomes("cronroute fire jobs slow --grace 50ms", 1) == {"slow": "failed"}


def test_an_error_keeps_its_lines_and_hides_its_secrets(cli):
    cli.app(r"""
        @handler.task
        def load(): raise OSError("two rows are bad:\nrow 7\nredis://me:" + "hunter2@db")
    """)
    done = cli("cronroute fire jobs load", 1)
    head, first, second, _ = done.stdout.splitlines()
    assert first.endswith("two rows are bad:") and second.index("row 7") == head.index("OUTCOME")
    assert "Traceback" in done.stderr and "\n    row 7\n" in done.stderr
    assert "me:hunter2" not in done.stdout + done.stderr


def test_run_prints_a_json_line_for_each_run_and_outlives_failures(cli):
    cli.app("@handler.task('* * * * * *')\ndef beat(): print('noise'); 1 / 0")
    process = start_run(cli, "--json --store none")
    process.wait_for('"status": "failed"', times=2)
    process.terminate()
    assert process.wait() == 0
    assert {json.loads(row)["task"] for row in process.out.read_text().splitlines()} == {"beat"}
    assert "with MemoryStore" in process.err.read_text()


def test_replicas_on_redis_run_each_instant_once(cli, redis_url, namespace):
    cli.app("@handler.task('* * * * * *')\ndef beat(ctx): print(ctx.scheduled_at)")
    line = f"cronroute run jobs --namespace {namespace}"
    replicas = [cli.start(line, CRONROUTE_STORE=redis_url) for _ in range(2)]
    for replica in replicas:
        replica.wait_for("'beat' (", times=2)
    for replica in replicas:
        replica.terminate()
    assert [replica.wait() for replica in replicas] == [0, 0]
    ran = [row for replica in replicas for row in replica.out.read_text().splitlines()]
    assert len(ran) == len(set(ran)) >= 2


def test_an_app_that_configures_logging_does_not_silence_the_command(sh):
    sh.app("""
        import logging.config
        logging.config.dictConfig({"version": 1})
        handler.task(name="broken")(lambda: 1 / 0)
    """)
    assert "Traceback" in sh("cronroute fire jobs broken", 1).stderr


def test_an_app_keeps_its_own_logging(cli):
    cli.app("import logging; logging.basicConfig(format='mine: %(message)s')")
    process = cli.start("cronroute run jobs")
    process.wait_for("serving")
    assert process.text().startswith("mine: serving 0 tasks")
    assert process.text().count("serving") == 1
