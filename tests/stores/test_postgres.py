import asyncio
import multiprocessing
import random
import re
import signal
import socket
import subprocess
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote
from uuid import uuid4

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool, ConnectionPool

from cronroute import CronHandler, StoreUnavailable, Task, Tick, ValidationError
from cronroute.stores import Change, PostgresStore, Scan
from cronroute.stores.postgres import database, queries
from cronroute.stores.postgres.settings import Settings
from tests.servers import HOST, pgbouncer, postgres_server, wait_until
from tests.stores.calls import add, get, in_processes, put, renew_while_silenced
from tests.stores.proxy import Proxy

pytestmark = pytest.mark.programs

PASSWORD = "hunter2/p@ss#word?"


def new(target, **options):
    return PostgresStore(target, namespace=uuid4().hex, **options)


def through(proxy):
    return f"postgresql://postgres@{HOST}:{proxy.port}/postgres"


def test_urls_and_pools_reach_one_store_and_show_no_password(caplog):
    with (
        postgres_server(password=PASSWORD) as server,
        ConnectionPool(server.url, min_size=1, kwargs={"row_factory": dict_row}) as pool,
    ):
        targets = [
            server.url,
            f" {server.url.replace('postgresql', 'POSTGRES')}\n",
            server.url.replace("postgresql", "postgresql+psycopg"),
            f"postgresql://{server.address}?user=postgres&password={quote(PASSWORD, safe='')}",
            f"host={HOST} port={server.port} user=postgres password='{PASSWORD}'",
            server.url.replace("postgresql", "postgis"),
            f"{server.url}?pgbouncer=true&supa=base-pooler.x&conn_max_age=600&ssl=prefer",
            pool,
            AsyncConnectionPool(server.url, open=False),
        ]
        stores = [PostgresStore(target, namespace="shop") for target in targets]
        for store in stores:
            add(store, 1)
            assert "hunter2" not in repr(store) and server.address in repr(store)
            store.close()
        assert {get(store, "a/count") for store in stores} == {str(len(stores))}
        with pool.connection() as connection:  # it is left as it was found
            assert connection.execute("SHOW enable_sort").fetchone() == {"enable_sort": "on"}

        with pytest.raises(StoreUnavailable, match="password authentication failed") as failure:
            get(new(server.url.replace("word", "ward")), "a/1")
        assert "hunter2" not in "".join(traceback.format_exception(failure.value)) + caplog.text


@pytest.mark.parametrize(
    "target",
    [
        "",
        "localhost:5432",
        "mysql://me:hunter2@host",
        "postgresql://me:hunter2",
        "postgresql://me:hunter2/x@host",
        "postgresql://me:12/hunter2@host",
        "postgresql://me:x@hunter2@host",
        "postgresql://me:x@hunter2/y@host",
        "postgresql://me:x@hunter2?y@host",
        "postgresql://me:hunter2%zz@host",
        "postgresql://me:hunter2@host?colour=red",
        "postgresql://me:x?hunter2=y@host/a@b",
        "postgresql://host?password=x&hunter2=y",
        "postgresql://me:hunter2@host?connect_timeout=soon",
        "host=db password=my hunter2",
        b"postgresql://me:hunter2@host",
        None,
    ],
)
def test_an_unreadable_target_is_refused_without_its_password(target):
    with pytest.raises(ValidationError) as refusal:
        new(target)
    assert "hunter2" not in "".join(traceback.format_exception(refusal.value))


@pytest.mark.parametrize(
    "target", ["postgres://me:x@db/shop?sslmode=require&schema=app", "host=db schema=app"]
)
def test_an_option_that_would_change_the_meaning_is_named(target):
    with pytest.raises(ValidationError, match="the option 'schema'"):
        new(target)


@pytest.mark.parametrize("option", ["ssl=require", "ssl=true", "ssl=1", "ssl=0&sslmode=require"])
def test_another_clients_way_to_require_tls_is_obeyed(postgres_url, option):
    with pytest.raises(StoreUnavailable, match="SSL was required"):
        get(new(f"{postgres_url}?{option}"), "a/1")


def test_namespaces_are_data_and_never_collide(postgres_url):
    names = ["a", "A", "a ", "a%20", "%(keys)s", "';--", "\\", "é", "\udcff", "a\0", "😀" * 100]
    stores = [PostgresStore(postgres_url, namespace=name) for name in names]
    for number, store in enumerate(stores):
        put(store, "a/1", str(number))
    assert [get(store, "a/1") for store in stores] == [str(n) for n in range(len(names))]
    for name in ("", None, "a" * 101):
        with pytest.raises(ValidationError, match="namespace"):
            PostgresStore(postgres_url, namespace=name)


def test_reading_creates_nothing_and_create_false_runs_no_ddl(postgres):
    url = postgres.new_database()
    assert get(new(url), "a/1") is None
    assert asyncio.run(new(url).scan([Scan("a/", "a0", 1, False)])) == [[]]
    for call in (get, lambda store, key: put(store, key, "x")):
        with pytest.raises(StoreUnavailable, match="create=False"):
            call(new(url, create=False), "a/1")
    assert postgres.sql("SELECT to_regclass('cronroute')", url=url) == [(None,)]


def test_the_manual_has_the_sql_and_the_rights_that_it_needs(postgres):
    manual = (Path(__file__).parents[2] / "docs/stores.md").read_text()
    (script,) = re.findall(r"```sql\n(.*?)```", manual, re.DOTALL)
    assert script.startswith(queries.TABLE)
    url = postgres.new_database()
    postgres.sql(f"CREATE ROLE app LOGIN; {script}", url=url)
    for create in (False, True):
        store = new(url.replace("//postgres@", "//app@"), create=create)
        add(store, 2)
        assert get(store, "a/count") == "2"


def test_the_table_is_closed_to_the_roles_that_default_grants_reach(postgres):
    url = postgres.new_database()
    setup = """CREATE ROLE "Anon; x" LOGIN; CREATE ROLE worker LOGIN;
        ALTER DEFAULT PRIVILEGES IN SCHEMA public GRANT ALL ON TABLES TO "Anon; x", PUBLIC"""
    postgres.sql(setup, url=url)
    put(PostgresStore(url, namespace="shop"), "a/1", "x")
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        postgres.sql("DELETE FROM cronroute", url=url.replace("//postgres@", "//Anon%3B%20x@"))
    postgres.sql("GRANT SELECT, INSERT, UPDATE, DELETE ON cronroute TO worker", url=url)
    put(PostgresStore(url, namespace="shop"), "a/2", "x")
    worker = PostgresStore(url.replace("//postgres@", "//worker@"), namespace="shop", create=False)
    add(worker, 1)
    assert get(worker, "a/1") == "x"


def test_replicas_that_start_together_all_create_the_table(postgres):
    url = postgres.new_database()
    start = multiprocessing.get_context("fork").Barrier(6)

    def replica(number):
        store = PostgresStore(url, namespace="shop")
        for _ in range(5):
            get(store, "a/count")
            start.wait(60)
            add(store, 1)
            start.wait(60)
            if number == 0:
                assert get(store, "a/count") == "6"
                postgres.sql("DROP TABLE cronroute", url=url)
            start.wait(60)

    in_processes(replica, 6)


@pytest.mark.parametrize("bounced", [False, True])
def test_processes_see_no_write_skew_and_no_deadlock(postgres, namespace, bounced):
    """In each contest, a process may put its own row only while nobody else's is there."""
    processes, rounds, contests = 4, 25, 40
    start = multiprocessing.get_context("fork").Barrier(processes)

    def key(turn, contest, number):
        return f"round{turn}/{contest}-{number}"

    def compete(url, number):
        store, chance = PostgresStore(url, namespace=namespace), random.Random(number)
        for turn in range(rounds):
            changes = []
            for contest in chance.sample(range(contests), contests):
                rivals = {key(turn, contest, n): None for n in range(processes) if n != number}
                mine = key(turn, contest, number)
                changes.append(Change(rivals, {mine: "won"}, {mine: 600}))
            # Rows that expire at once keep every writer purging what the others are locking.
            litter = [f"litter/{n}" for n in chance.sample(range(50), 10)]
            changes.append(Change({}, dict.fromkeys(litter, "x"), dict.fromkeys(litter, 0.001)))
            start.wait(60)
            for half in (changes[::2], changes[1::2]):
                asyncio.run(store.write(half))  # a deadlock would raise

    store = PostgresStore(postgres.url, namespace=namespace)
    if bounced:
        with pgbouncer(postgres) as bouncer:
            in_processes(lambda number: compete(bouncer.url, number), processes)
    else:
        in_processes(lambda number: compete(postgres.url, number), processes)
    scans = [Scan(f"round{turn}/", f"round{turn}0", 1000, False) for turn in range(rounds)]
    for winners in asyncio.run(store.scan(scans)):
        assert len({name.partition("-")[0] for name, _ in winners}) == len(winners) == contests


@contextmanager
def write_behind_a_rival(postgres, store, changes, sets="value = 'new'"):
    """The write waits for a rival that has changed "a/watched", and commits as the block ends."""
    with ThreadPoolExecutor() as threads, psycopg.connect(postgres.url) as rival:
        rival.execute(
            "INSERT INTO cronroute VALUES (%s || '/a/watched', '', '', 'new')"
            f" ON CONFLICT (key, key_digest) DO UPDATE SET {sets}",
            [store.namespace],
        )
        waiting = threads.submit(asyncio.run, store.write(changes))
        wait_until(lambda: postgres.sql("SELECT 1 FROM pg_locks WHERE NOT granted"), "the wait")
        yield waiting


@pytest.mark.parametrize("before", [None, "old"])
def test_a_row_that_is_only_expected_is_checked_after_its_writer_commits(postgres, before):
    store = new(postgres.url)
    put(store, "a/watched", before)
    put(store, "a/old", "old")
    changes = [
        Change({"a/watched": before}, {"a/early": "x", "a/old": None, "z/late": "x"}, {}),
        Change({"a/free": None}, {"a/unrelated": "x"}, {}),
    ]
    with write_behind_a_rival(postgres, store, changes) as waiting:
        put(store, "a/other", "x")  # neither other rows nor reads are held up
        assert get(store, "a/watched") == before
    assert waiting.result() == [False, True]
    left = "SELECT key FROM cronroute WHERE starts_with(key, %s) ORDER BY key"
    names = [key.rpartition("/")[2] for (key,) in postgres.sql(left, [store.namespace])]
    assert names == ["old", "other", "unrelated", "watched"]


@pytest.mark.parametrize("before", [None, "old"])
@pytest.mark.parametrize("value", [None, "mine"])
def test_a_change_that_expects_nothing_is_made_after_a_rival(postgres, before, value):
    store = new(postgres.url)
    put(store, "a/watched", before)
    change = Change({}, {"a/early": "x", "a/watched": value}, {})
    with write_behind_a_rival(postgres, store, [change]) as waiting:
        pass
    assert waiting.result() == [True]
    assert asyncio.run(store.read(["a/early", "a/watched"])) == ["x", value]


def test_a_row_that_expires_while_its_lock_is_awaited_is_not_renewed(postgres):
    store = new(postgres.url)
    assert asyncio.run(store.write([Change({}, {"a/watched": "1"}, {"a/watched": 1})])) == [True]
    renewal = Change({"a/watched": "1"}, {"a/watched": "1"}, {"a/watched": 60})
    only_locks = "value = NULL WHERE false"
    with write_behind_a_rival(postgres, store, [renewal], only_locks) as waiting:
        wait_until(lambda: get(store, "a/watched") is None, "it to expire")
    assert waiting.result() == [False]


def test_a_change_that_has_already_lost_waits_for_no_lock(postgres):
    store = new(postgres.url)
    put(store, "a/watched", "old")
    with write_behind_a_rival(postgres, store, [Change({}, {"a/watched": "x"}, {})]):
        loser = Change({"a/watched": "older"}, {"a/watched": "mine"}, {})
        assert asyncio.run(store.write([loser])) == [False]


@pytest.mark.parametrize("bounced", [False, True])
def test_it_outlives_restarts_and_dropped_connections(bounced):
    with postgres_server() as server, pgbouncer(server) as bouncer:
        first = bouncer if bounced else server
        store = new(first.url)
        add(store, 1)
        server.drop_connections()
        add(store, 1)
        first.restart(signal.SIGKILL if bounced else signal.SIGQUIT)
        add(store, 1)
        first.stop()
        for _ in range(2):
            with pytest.raises(StoreUnavailable, match="refused"):
                get(store, "a/count")
        first.start()
        assert get(store, "a/count") == "3"


def test_only_a_session_of_its_own_keeps_prepared_statements(postgres):
    def prepared_by(store):
        add(store, 2)
        count = "SELECT json_build_array(count(*)) FROM pg_prepared_statements"
        return asyncio.run(store._run(count))[0]

    with (
        pgbouncer(postgres, "default_pool_size=1") as bouncer,
        ConnectionPool(postgres.url, min_size=1) as pool,
    ):
        assert [prepared_by(new(each)) for each in (postgres.url, bouncer.url, pool)] == [3, 0, 0]


def test_the_server_ends_an_idle_session_of_the_stores_but_not_a_poolers(postgres, monkeypatch):
    with pgbouncer(postgres, "default_pool_size=1") as bouncer:
        get(new(bouncer.url), "a/1")
        assert bouncer.sql("SHOW idle_session_timeout") == [("0",)]
    store = new(f"{postgres.url}?application_name=idle")
    with monkeypatch.context() as patch:
        patch.setattr(database, "_IDLE_LIMIT", "500ms")
        put(store, "a/1", "x")
    sessions = "SELECT 1 FROM pg_stat_activity WHERE application_name = 'idle'"
    wait_until(lambda: not postgres.sql(sessions), "the session to end")
    assert get(store, "a/1") == "x"


def test_a_lost_reply_raises_rather_than_reporting_a_refusal(postgres):
    with Proxy(postgres.port) as proxy:
        store = new(through(proxy))
        put(store, "a/0", "creates the table")
        proxy.lose_reply = lambda request: b"a/1" in request and not proxy.lost_replies
        with pytest.raises(StoreUnavailable):
            asyncio.run(store.write([Change({"a/1": None}, {"a/1": "x"}, {})]))
        assert get(store, "a/1") == "x"


def test_a_silent_server_frees_the_thread(postgres, monkeypatch):
    with Proxy(postgres.port) as proxy:
        store = new(through(proxy))
        put(store, "a/1", "x")
        with monkeypatch.context() as patch:
            patch.setattr(database, "_REPLY_LIMIT", 0.05)
            proxy.silent = True
            with pytest.raises(StoreUnavailable, match="No reply"):
                get(store, "a/1")
        proxy.silent = False
        assert get(store, "a/1") == "x"


@pytest.mark.parametrize("pooled", [False, True])
def test_a_lease_outlives_connections_that_all_go_silent(postgres, pooled):
    with Proxy(postgres.port) as proxy, ConnectionPool(through(proxy)) as pool:
        renew_while_silenced(new(pool if pooled else through(proxy)), proxy)


def test_one_unanswered_call_spares_the_next_the_same_wait(postgres, monkeypatch):
    with Proxy(postgres.port) as proxy, ConnectionPool(through(proxy)) as pool:
        pool.wait()
        store = new(pool)
        put(store, "a/1", "x")
        proxy.silence_open_connections()
        with monkeypatch.context() as patch, pytest.raises(StoreUnavailable, match="No reply"):
            patch.setattr(database, "_REPLY_LIMIT", 0.05)
            get(store, "a/1")
        assert get(store, "a/1") == "x"


@pytest.mark.parametrize(
    "make",
    [
        str,
        lambda url: AsyncConnectionPool(url, open=False),
        lambda url: ConnectionPool(kwargs=conninfo_to_dict(url), open=False),
    ],
)
def test_its_own_connections_have_keepalives_and_a_time_limit(postgres_url, make):
    for query, timeout, call_limit in [("", "3", 5), ("?connect_timeout=30", "30", 32)]:
        settings = Settings(make(postgres_url + query))
        with settings.connect() as connection:
            options = connection.info.get_parameters()
        assert (options["keepalives_idle"], options["connect_timeout"]) == ("30", timeout)
        assert settings.call_limit == call_limit


def tick(store):
    handler = CronHandler({"sync": Task(lambda: None, "* * * * *")}, store=store)
    return asyncio.run(handler(Tick()))["sync"].status


def test_a_tick_waits_for_a_server_to_wake_as_long_as_the_user_allows(postgres):
    with Proxy(postgres.port) as proxy:
        proxy.asleep_until = time.monotonic() + 11  # two calls would fail by then
        assert tick(new(f"{through(proxy)}?connect_timeout=30")) == "succeeded"


def test_a_tick_gets_past_hosts_that_are_silent(postgres):
    with socket.create_server((HOST, 0)) as silent:
        hosts = [f"{HOST}:{silent.getsockname()[1]}"] * 2 + [postgres.address]
        assert tick(new(f"postgresql://postgres@{','.join(hosts)}/postgres")) == "succeeded"


def test_a_url_and_a_pool_work_on_both_sides_of_a_fork(postgres):
    url = postgres.new_database()
    postgres.sql("CREATE SCHEMA jobs", url=url)

    def configure(connection):
        connection.execute("SET search_path = jobs")
        connection.commit()

    with ConnectionPool(url, min_size=1, configure=configure) as pool:
        for store in (new(url), new(pool)):
            add(store, 1)
            in_processes(lambda _, store=store: (add(store, 10), store.close()), 2)
            add(store, 1)
            assert get(store, "a/count") == "22"
    assert postgres.sql("SELECT value FROM jobs.cronroute", url=url) == [("22",)]


def test_the_work_of_a_call_does_not_grow_with_the_table(postgres):
    url = postgres.new_database()
    store = PostgresStore(url, namespace="shop")
    put(store, "a/1", "x")
    # The planner's statistics stay those of a table with one row.
    postgres.sql("ALTER TABLE cronroute SET (autovacuum_enabled = off); ANALYZE cronroute", url=url)
    add(store, 1)  # and so do the plans that the connection keeps
    asyncio.run(store.scan([Scan("a/", "a0", 1, False)]))
    fill = "INSERT INTO cronroute SELECT 'shop/' || %s || n, '', '', 'x', %s"
    fill += " FROM generate_series(1, 30000) AS n"
    postgres.sql(fill, ["live/", 1e10], url=url)
    postgres.sql(fill, ["expired/", 1], url=url)

    scans = [Scan("live/", "live0", 2, descending) for descending in (False, True)]
    assert asyncio.run(store.scan(scans)) == [
        [("live/1", "x"), ("live/10", "x")],
        [("live/9999", "x"), ("live/9998", "x")],
    ]
    assert get(store, "expired/5") is None
    change = Change({"live/5": "x", "a/2": None}, {"live/5": None, "a/3": "x"}, {})
    assert asyncio.run(store.write([change])) == [True]
    store.close()  # a connection reports its counts as it ends

    counts = "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_user_tables WHERE n_tup_del > 100"
    assert wait_until(lambda: postgres.sql(counts, url=url), "the counts")[0][0] < 300
    assert postgres.sql("SELECT count(*), count(value) FROM cronroute", url=url) == [(59902,) * 2]


def test_a_process_ends_cleanly_without_closing_its_store(postgres_url):
    code = (
        "import asyncio, sys; from cronroute.stores import *;"
        "store = PostgresStore(sys.argv[1], namespace='ends');"
        "asyncio.run(store.write([Change({}, {'a/1': 'x'}, {})]))"
    )
    command = [sys.executable, "-W", "error", "-c", code, postgres_url]
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""


def test_a_missing_driver_names_the_extra():
    code = (
        "import sys; sys.modules['psycopg'] = None; from cronroute.stores import PostgresStore;"
        "PostgresStore('postgresql:///shop', namespace='shop')"
    )
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert "MissingDependency" in error and "`postgres` extra" in error
