"""A script that test_django.py runs inside a Django project, once for each connection style."""

import asyncio
import os
import threading
import time
from functools import partial

import psycopg
from django.db import connection, transaction

from cronroute import (
    CronHandler,
    Task,
    Tick,
    TickFailed,
    with_error_reporting,
    with_scope,
    with_timeout,
)

admin = psycopg.connect(os.environ["DATABASE_URL"], autocommit=True)
OTHERS = "FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
OTHERS += " AND backend_type = 'client backend'"


def query(sql="SELECT 1"):
    with connection.cursor() as cursor:
        cursor.execute(sql)


def run(fn, *middleware, copies=1):
    """How the runs ended: "succeeded", or the name of an error."""
    tasks = {str(n): Task(fn, "* * * * *", middleware=middleware) for n in range(copies)}
    try:
        report = CronHandler(tasks).run_sync(Tick())
    except TickFailed as failed:
        report = failed.report
    return {type(run.error).__name__ if run.error else run.status for run in report.values()}


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, condition
        time.sleep(0.01)


def connection_count():
    return admin.execute(f"SELECT count(*) {OTHERS}").fetchone()[0]


def all_are_given_back():
    if pool := connection.pool:
        return pool.get_stats()["pool_available"] == connection_count() == pool.max_size
    return connection_count() == 0


def drop_connections():
    wait_until(all_are_given_back)
    admin.execute(f"SELECT pg_terminate_backend(pid, 60000) {OTHERS}")


def notes():
    return {text for (text,) in admin.execute("SELECT text FROM notes")}


def check_a_burst():
    assert run(partial(query, "SELECT pg_sleep(0.01)"), copies=150) == {"succeeded"}


def check_dropped_connections():
    for copies in (1, 20):
        drop_connections()
        assert run(query, copies=copies) == {"succeeded"}


def check_a_connection_dropped_in_mid_run():
    assert run(partial(query, "SELECT pg_terminate_backend(pg_backend_pid())")) != {"succeeded"}
    assert run(query, copies=20) == {"succeeded"}


def check_a_reporter():
    drop_connections()
    reporting = with_error_reporting(lambda *_: query("INSERT INTO notes VALUES ('reported')"))
    assert run(lambda: 1 / 0, reporting) == {"ZeroDivisionError"}
    assert "reported" in notes()


def check_a_timeout():
    has_connected, may_end = threading.Event(), threading.Event()

    def slow():
        query()
        has_connected.set()
        may_end.wait()
        query("INSERT INTO notes VALUES ('late')")

    while not has_connected.is_set():  # on a busy machine, the limit can pass before it starts
        assert run(slow, with_timeout(0.2)) == {"TaskTimeout"}
    assert run(query) == {"succeeded"}
    may_end.set()
    wait_until(lambda: "late" in notes())


def check_atomic():
    def write(text):
        query(f"INSERT INTO notes VALUES ('{text}')")
        assert text == "kept"

    drop_connections()
    assert run(partial(write, "kept"), with_scope(transaction.atomic)) == {"succeeded"}
    assert run(partial(write, "undone"), with_scope(transaction.atomic)) == {"AssertionError"}
    assert notes() & {"kept", "undone"} == {"kept"}


def check_a_transaction_left_open():
    def careless():
        transaction.atomic().__enter__()
        query("INSERT INTO notes VALUES ('open')")

    assert run(careless, copies=40) == {"succeeded"}
    assert run(query, copies=40) == {"succeeded"}
    assert "open" not in notes()


def check_the_async_orm():
    from asgiref.sync import sync_to_async

    async def ask():
        await sync_to_async(query)()

    assert run(ask) == {"succeeded"}
    admin.execute(f"SELECT pg_terminate_backend(pid, 60000) {OTHERS}")
    run(ask)  # this one finds that the connection is gone
    assert run(ask) == {"succeeded"}
    asyncio.run(sync_to_async(lambda: connection.close())())


if __name__ == "__main__":
    admin.execute("CREATE TABLE notes (text text)")
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            check()
            wait_until(all_are_given_back)
            print(name)
