import asyncio
import multiprocessing
import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from cronroute.errors import StoreUnavailable, ValidationError
from cronroute.stores import Change, Scan, SQLiteStore, sqlite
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


def test_a_child_keeps_its_writes_after_its_parent_lets_go(tmp_path):
    store = SQLiteStore(tmp_path / "cron.db")
    put(store, "a/1", "parent")
    step = forking.Barrier(2)

    def work():
        put(store, "a/2", "before")
        step.wait()
        step.wait()
        put(store, "a/3", "after")
        os.kill(os.getpid(), signal.SIGKILL)

    child = forking.Process(target=work, daemon=True)
    child.start()
    step.wait()
    get(store, "a/1")
    store.close()
    step.wait()
    child.join()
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
    monkeypatch.setattr(sqlite, "CALL_LIMIT", 1.1)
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
