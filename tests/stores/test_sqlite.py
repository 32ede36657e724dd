import asyncio
import multiprocessing
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from cronroute.errors import StoreUnavailable, ValidationError
from cronroute.stores import Change, Scan, SQLiteStore
from cronroute.stores.sqlite import file, tables
from tests.stores.calls import add, get, put

forking = multiprocessing.get_context("fork")


def test_processes_that_start_at_once_lose_no_update(tmp_path):
    start = forking.Barrier(8)

    def work():
        for number in range(10):
            start.wait()
            add(SQLiteStore(tmp_path / f"{number}.db"), 3)

    workers = [forking.Process(target=work, daemon=True) for _ in range(8)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert [get(SQLiteStore(tmp_path / f"{n}.db"), "a/count") for n in range(10)] == ["24"] * 10


FORKING_SERVER = """
import ctypes, multiprocessing, os, signal, time
from cronroute.stores import SQLiteStore
from tests.stores.calls import get, put

store, (parent, child) = SQLiteStore({path!r}), multiprocessing.Pipe()
put(store, "a/1", "parent")
time.sleep(0.1)  # a bare fork needs the store's thread to be asleep
if not {fork}():
    signal.alarm(60)
    put(store, "a/2", "before")
    child.send("written")
    child.recv()
    put(store, "a/3", "after")
    os.kill(os.getpid(), signal.SIGKILL)
child.close()
parent.recv()
get(store, "a/1")
store.close()
parent.send("closed")
os.wait()
"""


@pytest.mark.parametrize("fork", ["os.fork", "ctypes.PyDLL(None).fork"], ids=["Python", "uWSGI"])
def test_a_child_keeps_its_writes_after_its_parent_lets_go(tmp_path, fork):
    store = SQLiteStore(tmp_path / "cron.db")
    code = FORKING_SERVER.format(path=str(store.path), fork=fork)
    command = [sys.executable, "-W", "ignore", "-c", code]
    done = subprocess.run(command, capture_output=True, cwd=Path(__file__).parents[2])
    assert (done.returncode, done.stderr) == (0, b"")  # nor did its log go from under it
    assert asyncio.run(store.read(["a/1", "a/2", "a/3"])) == ["parent", "before", "after"]


def test_reading_creates_and_changes_nothing(tmp_path):
    store = SQLiteStore(tmp_path / "cron.db")
    assert get(store, "a/1") is None
    assert not list(tmp_path.iterdir())

    with closing(sqlite3.connect(store.path)) as other:
        other.execute("CREATE TABLE orders (id)")
    before = store.path.read_bytes()
    assert get(store, "a/1") is None
    assert asyncio.run(store.scan([Scan("a/", "a0", 1, False)])) == [[]]
    assert store.path.read_bytes() == before


def test_deleted_and_expired_rows_leave_the_file(tmp_path):
    store = SQLiteStore(tmp_path / "cron.db")
    put(store, "a/1", "x", ttl=0.001)
    while get(store, "a/1"):
        pass
    put(store, "a/2", "x")
    asyncio.run(store.write([Change({}, {"a/2": None, "a/3": "x"}, {})]))
    with closing(sqlite3.connect(store.path)) as other:
        assert other.execute("SELECT * FROM cronroute").fetchall() == [("a/3", "x", None)]
        assert other.execute("PRAGMA journal_mode").fetchone() == ("wal",)


SESSION = "session:1/alive"


def sql(store, statement, *parameters):
    with closing(sqlite3.connect(store.path)) as other, other:
        return other.execute(statement, parameters).fetchall()


def step_the_wall_clock(store, seconds):
    """To the store, this is the same as moving every stored time the other way."""
    sql(store, "UPDATE cronroute SET expires = expires - ?", seconds)


@pytest.mark.parametrize("step", [60, 86400 * 365, -3600])
def test_a_step_of_the_wall_clock_changes_no_expiry(tmp_path, monkeypatch, step):
    store, other = SQLiteStore(tmp_path / "cron.db"), SQLiteStore(tmp_path / "cron.db")
    put(store, SESSION, "1", ttl=30)
    step_the_wall_clock(store, step)
    takeover = [Change({SESSION: None}, {"a/lease": "taken"}, {})]
    assert asyncio.run(other.write(takeover)) == [False]
    assert get(other, SESSION) == "1"
    monkeypatch.setattr(tables, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 31))
    assert get(other, SESSION) is None
    assert asyncio.run(other.write(takeover)) == [True]


@pytest.mark.parametrize(("step", "session"), [(5, "1"), (31, None), (-3600, None)])
def test_after_a_restart_a_dead_session_lasts_no_longer_than_its_ttl(tmp_path, step, session):
    store = SQLiteStore(tmp_path / "cron.db")
    put(store, SESSION, "1", ttl=30)
    put(store, "ids/1", "x", ttl=86400)
    sql(store, "UPDATE cronroute_timers SET boot = 'an earlier one'")
    step_the_wall_clock(store, step)
    assert [get(store, SESSION), get(store, "ids/1")] == [session, "x"]


def test_it_opens_a_file_from_a_version_that_knew_only_the_wall_clock(tmp_path):
    store, now = SQLiteStore(tmp_path / "cron.db"), time.time()
    sql(store, "CREATE TABLE cronroute (key TEXT PRIMARY KEY, value TEXT NOT NULL, expires REAL)")
    sql(store, "INSERT INTO cronroute VALUES ('a/1', 'x', ?), ('a/2', 'x', ?)", now + 99, now - 1)
    for _ in range(2):
        assert [get(store, "a/1"), get(store, "a/2")] == ["x", None]
        put(store, "a/3", "x", ttl=500)
    ((expires,),) = sql(store, "SELECT expires FROM cronroute WHERE key = 'a/3'")
    assert now + 499 < expires < time.time() + 501
    sql(store, "UPDATE cronroute SET value = 'y', expires = ? WHERE key = 'a/3'", now - 1)
    assert get(store, "a/3") is None


def test_a_write_purges_only_some_of_the_rows_that_expired_together(tmp_path):
    store, rows = SQLiteStore(tmp_path / "cron.db"), {f"a/{n}": "x" for n in range(1000)}
    asyncio.run(store.write([Change({}, rows, dict.fromkeys(rows, 0.001))]))
    time.sleep(0.01)
    put(store, "b/1", None)
    for table in ("cronroute", "cronroute_timers"):
        assert sql(store, f"SELECT count(*) FROM {table}") == [(900,)]


def test_a_commit_waits_for_the_disk(tmp_path):
    store = SQLiteStore(tmp_path / "cron.db")
    put(store, "a/1", "x")
    assert store._file._connection.execute("PRAGMA synchronous").fetchone() == (2,)  # FULL


def add_in_another_process(path):
    code = (
        "import sys; from cronroute.stores import SQLiteStore; from tests.stores.calls import add"
    )
    code += "; add(SQLiteStore(sys.argv[1]), 1)"
    subprocess.run([sys.executable, "-c", code, path], check=True, cwd=Path(__file__).parents[2])


@pytest.mark.parametrize("newcomer_first", [False, True])
@pytest.mark.parametrize("pattern", ["cron.db", "cron.db*"])
def test_a_deleted_file_becomes_one_store_again(tmp_path, caplog, pattern, newcomer_first):
    store = SQLiteStore(tmp_path / "cron.db")
    add(store, 10)
    for path in tmp_path.glob(pattern):
        path.unlink()
    if newcomer_first:
        add_in_another_process(store.path)
    add(store, 1)
    add_in_another_process(store.path)
    assert get(store, "a/count") == str(2 + newcomer_first)
    assert caplog.text.count("deleted or replaced") == 1


def test_a_replaced_file_is_used_as_it_is(tmp_path, caplog):
    store, backup = SQLiteStore(tmp_path / "cron.db"), SQLiteStore(tmp_path / "backup.db")
    add(backup, 3)
    backup.close()
    add(store, 10)
    backup.path.rename(store.path)
    add(store, 1)
    add_in_another_process(store.path)
    assert get(store, "a/count") == "5"
    assert "deleted or replaced" in caplog.text


def test_the_path_is_resolved_once(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    relative = SQLiteStore("a b?#.db")
    monkeypatch.chdir(tmp_path.parent)
    put(relative, "a/1", "x")
    assert get(SQLiteStore("~/a b?#.db"), "a/1") == "x"
    assert repr(relative) == f"SQLiteStore({str(tmp_path / 'a b?#.db')!r})"


@pytest.mark.parametrize(
    ("path", "hint"),
    [
        (":memory:", "MemoryStore"),
        ("", "MemoryStore"),
        (".", "is a folder"),
        ("sqlite:///cron.db", "path of a file"),
        ("file::memory:", "path of a file"),
        (None, "path of a file"),
    ],
)
def test_what_is_no_file_is_refused(path, hint):
    with pytest.raises(ValidationError, match=hint):
        SQLiteStore(path)


def test_a_missing_folder_is_named_and_may_come_later(tmp_path):
    store = SQLiteStore(tmp_path / "data" / "cron.db")
    with pytest.raises(StoreUnavailable, match="data doesn't exist"):
        get(store, "a/1")
    (tmp_path / "data").mkdir()
    put(store, "a/1", "x")


def test_another_kind_of_file_is_left_alone(tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("Some notes.\n" * 50)
    with pytest.raises(StoreUnavailable, match=r"notes\.txt: file is not a database"):
        put(SQLiteStore(path), "a/1", "x")
    assert path.read_text() == "Some notes.\n" * 50


def test_a_locked_file_fails_in_time_and_recovers(tmp_path, monkeypatch):
    monkeypatch.setattr(file, "CALL_LIMIT", 1.1)
    store = SQLiteStore(tmp_path / "cron.db")
    put(store, "a/1", "x")
    with closing(sqlite3.connect(store.path)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert get(store, "a/1") == "x"
        with pytest.raises(StoreUnavailable, match="locked"):
            put(store, "a/1", "y")
    put(store, "a/1", "z")


def test_a_process_ends_cleanly_without_closing_its_store(tmp_path):
    code = (
        "import asyncio; from cronroute.stores import *; store = SQLiteStore('cron.db');"
        "asyncio.run(store.write([Change({}, {'a/1': 'x'}, {})]))"
    )
    command = [sys.executable, "-W", "error", "-c", code]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True, check=True).stderr == b""
