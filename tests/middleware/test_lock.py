import asyncio
import threading
import time

import pytest

from cronroute import (
    CronHandler,
    LockHeld,
    LockLost,
    StoreUnavailable,
    Task,
    ValidationError,
    acquire_lock,
    with_error_reporting,
    with_lock,
    with_retry,
    with_timeout,
)
from cronroute.stores import MemoryStore, RedisStore
from tests.support import (
    HOURLY,
    MINUTELY,
    Link,
    cancel,
    elapsed,
    noop,
    python,
    real,
    run_one,
    script,
    sleeper,
    statuses,
    tick,
    virtual,
)


async def is_free(store, key):
    try:
        async with acquire_lock(store, key):
            return True
    except LockHeld:
        return False


@virtual
async def test_once_per_instant_however_fast_and_in_whatever_order():
    store, ran = MemoryStore(), []

    def replica():
        task = Task(lambda ctx: ran.append(ctx.scheduled_at.minute), MINUTELY)
        return CronHandler({"a": task}, middleware=[with_lock(lambda env: env)])

    for minute in (2, 0, 2, 1, 0, 1):
        await replica()(tick(minutes=minute), store)
    assert ran == [2, 0, 1]


@pytest.mark.parametrize(("wait", "status"), [(0, "skipped"), (10, "skipped"), (60, "succeeded")])
@pytest.mark.parametrize("with_store", [True, False])
@virtual
async def test_an_overlap_is_skipped_or_waits(wait, status, with_store):
    store = MemoryStore()
    handler = CronHandler(
        {"a": Task(sleeper(100), MINUTELY, middleware=[with_lock(store, wait=wait)])},
        store=store if with_store else None,
    )
    first = asyncio.create_task(handler(tick()))
    await asyncio.sleep(60)
    second = (await handler(tick(minutes=1)))["a"]
    assert (second.status, (await first)["a"].status) == (status, "succeeded")
    if status == "skipped":
        assert second.reason == "its previous run is still going"
    else:
        assert 200 <= elapsed() < 201


@virtual
async def test_tasks_that_share_a_key_take_turns_and_keep_their_own_claims():
    async def work(ctx):
        await asyncio.sleep(5)
        return ctx.lease.token, ctx.lease.key

    tasks = {name: Task(work, HOURLY) for name in "abc"}
    handler = CronHandler(tasks, middleware=[with_lock(MemoryStore(), key="db", wait="1m")])
    runs = (await handler(tick())).values()
    assert len({run.result for run in runs}) == 3
    assert {run.result[1] for run in runs} == {"db"}
    assert elapsed() >= 15


@virtual
async def test_a_chain_passes_a_shared_key_along():
    tasks = {"a": Task(noop, HOURLY), "b": Task(noop, after="a"), "c": Task(noop, after="b")}
    handler = CronHandler(tasks, middleware=[with_lock(Link(), key="db")])
    assert set(statuses(await handler(tick())).values()) == {"succeeded"}


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("handlers_store", ["none", "same", "alias"])
@virtual
async def test_a_retry_and_a_store_re_enter_the_lock(order, handlers_store):
    store, tokens = MemoryStore(), []

    async def flaky(ctx):
        tokens.append(ctx.lease.token)
        if ctx.attempt < 3:
            raise ValueError

    async def rival():
        await asyncio.sleep(0.4)  # between two attempts
        return await is_free(store, "task")

    stack = [with_retry(), with_lock(store, ttl=20)][::order]
    main = {"none": None, "same": store, "alias": Link(store)}[handlers_store]
    run, was_free = await asyncio.gather(run_one(flaky, *stack, store=main), rival())
    assert (run.status, run.attempts, len(set(tokens)), was_free) == ("succeeded", 3, 1, False)
    assert await is_free(store, "task")


@pytest.mark.parametrize("one_object", [True, False])
@virtual
async def test_locked_roots_go_to_one_replica_so_their_join_runs(one_object):
    store, ran = MemoryStore(), []

    def replica():
        link = Link(store)
        locks = {name: with_lock(link if one_object else Link(store)) for name in "ab"}
        tasks = {name: Task(sleeper(1), HOURLY, middleware=[locks[name]]) for name in "ab"}
        return CronHandler({**tasks, "join": Task(ran.append, after=["a", "b"])})

    await asyncio.gather(*(replica()(tick()) for _ in range(3)))
    assert len(ran) == 1


@virtual
async def test_a_lock_inside_a_users_middleware_keeps_both_promises():
    lock = with_lock(MemoryStore())

    async def conditional(ctx, call_next):
        return await lock(ctx, call_next)

    runs = [await run_one(noop, conditional) for _ in range(2)]
    assert [run.status for run in runs] == ["succeeded", "skipped"]


@virtual
async def test_cancelling_the_call_frees_the_key():
    store = MemoryStore()
    call = asyncio.create_task(run_one(sleeper(600), with_lock(store)))
    await asyncio.sleep(100)
    assert not await is_free(store, "task")
    await cancel(call)
    assert await is_free(store, "task")


@virtual
async def test_a_holder_that_cannot_renew_stops_before_another_can_start():
    link, reported = Link(), []
    reporting = with_error_reporting(lambda error, ctx: reported.append((error, elapsed())))
    call = asyncio.create_task(run_one(sleeper(600), reporting, with_retry(), with_lock(link)))
    await asyncio.sleep(1)
    link.hangs = True
    async with acquire_lock(link.store, "task", wait=60):
        taken_at = elapsed()
    run = await call
    assert (type(run.error), run.attempts) == (LockLost, 1)
    assert reported == [(run.error, 27)]
    assert taken_at >= 30


@virtual
async def test_a_short_outage_costs_a_holder_nothing():
    link = Link()
    call = asyncio.create_task(run_one(sleeper(100), with_lock(link)))
    for link.down in (False, True, False):
        await asyncio.sleep(8 if not link.down else 15)
    assert (await call).status == "succeeded"


@pytest.mark.parametrize("fault", ["down", "hangs"])
@virtual
async def test_without_the_store_nothing_runs_and_the_reporter_hears(fault):
    link, reported = Link(), []
    setattr(link, fault, True)
    reporting = with_error_reporting(lambda error, ctx: reported.append(error))
    run = await run_one(reported.append, reporting, with_lock(link))
    assert isinstance(run.error, StoreUnavailable)
    assert reported == [run.error]
    assert elapsed() < 25


@virtual
async def test_by_hand():
    store = MemoryStore()
    async with acquire_lock(store, "k") as first:
        await asyncio.sleep(600)
        with pytest.raises(LockHeld, match="'k' is held"):
            async with acquire_lock(store, "k", wait=3):
                pass
        assert await is_free(store, "other")
    with pytest.raises(TimeoutError, match="mine"):
        async with acquire_lock(store, "k") as second:
            raise TimeoutError("mine")
    async with acquire_lock(MemoryStore(), "k") as after_data_loss:
        assert first.token < second.token <= after_data_loss.token
    await asyncio.sleep(8 * 86400)
    await store.write([])
    assert list(store._rows) == ["format/version"]


@virtual
async def test_by_hand_a_lost_lease_ends_the_block():
    link = Link()
    with pytest.raises(LockLost):
        async with acquire_lock(link, "k", ttl=10):
            link.down = True
            await asyncio.sleep(600)
    assert elapsed() < 20


def test_bad_locks_are_refused():
    for options in ({"key": ""}, {"key": 7}, {"ttl": 0}, {"wait": "never"}):
        with pytest.raises(ValidationError):
            with_lock(MemoryStore(), **options)
    with pytest.raises(ValidationError, match="A store is"):
        with_lock(MemoryStore)


@real
async def test_the_lease_is_renewed_while_the_loop_is_blocked(redis_url, namespace):
    store = RedisStore(redis_url, namespace=namespace)

    async def blocks():
        time.sleep(3)
        return await is_free(store, "task")

    assert (await run_one(blocks, with_lock(store, ttl=2))).result is False


def test_a_timed_out_thread_keeps_its_key_after_the_loop_has_closed():
    store, release = MemoryStore(), threading.Event()
    run = asyncio.run(run_one(release.wait, with_lock(store), with_timeout(0.5)))
    assert run.status == "failed"
    assert not asyncio.run(is_free(store, "task"))
    release.set()

    async def take():
        async with acquire_lock(store, "task", wait=20) as lease:
            return lease.key

    assert asyncio.run(take()) == "task"


def test_three_processes_run_a_graph_once_and_in_order(tmp_path, redis_url, namespace):
    source = """
        import sys
        from datetime import datetime
        from cronroute import CronHandler, Tick, with_lock
        from cronroute.stores import RedisStore

        store = RedisStore(sys.argv[1], namespace=sys.argv[2])
        handler = CronHandler(middleware=[with_lock(store)])

        def note(ctx):
            with open("log", "a") as log:
                print(ctx.scheduled_at.minute, ctx.task, *sorted(ctx.results), file=log)

        handler.task("* * * * *", name="left")(note)
        handler.task("* * * * *", name="right")(note)
        handler.task(name="join", after=["left", "right"])(note)
        for line in sys.stdin:
            handler.run_sync(Tick(cron="* * * * *", at=datetime(2027, 1, 4, 10, int(line))))
            print(flush=True)
    """
    app = script(tmp_path, source)
    replicas = [python(app, redis_url, namespace, stdin=-1) for _ in range(3)]
    for minute in range(30):
        for replica in replicas:
            print(minute, file=replica.stdin, flush=True)
        assert [replica.stdout.readline() for replica in replicas] == ["\n"] * 3
    for replica in replicas:
        replica.communicate()
    lines = (tmp_path / "log").read_text().splitlines()
    assert len(lines) == 90
    for minute in range(30):
        *roots, join = lines[3 * minute : 3 * minute + 3]
        assert sorted(roots) == [f"{minute} left", f"{minute} right"]
        assert join == f"{minute} join left right"


@virtual
async def test_a_thread_that_heeds_its_flag_frees_its_key_before_the_call_ends():
    store = MemoryStore()
    await run_one(lambda ctx: ctx.cancelled.wait(), with_lock(store), with_timeout(5))
    assert await is_free(store, "task")


@virtual
async def test_a_second_cancellation_does_not_free_the_key_early():
    async def slow_to_stop():
        try:
            await asyncio.sleep(600)
        finally:
            await asyncio.sleep(100)

    store = MemoryStore()
    call = asyncio.create_task(run_one(slow_to_stop, with_lock(store)))
    for _ in range(2):
        await asyncio.sleep(1)
        call.cancel()
    await asyncio.sleep(60)
    assert (call.cancelled(), await is_free(store, "task")) == (True, False)
    await asyncio.sleep(60)
    assert await is_free(store, "task")


@real
async def test_by_hand_a_lease_lost_while_the_loop_was_blocked_is_an_error():
    link = Link()
    with pytest.raises(LockLost):
        async with acquire_lock(link, "k", ttl=0.5):
            link.down = True
            time.sleep(0.6)
            link.down = False


@real
async def test_a_loop_that_is_blocked_before_it_sees_its_claim_keeps_it():
    class BlocksOnce(Link):
        blocked = False

        async def write(self, changes):
            made = await super().write(changes)
            if not self.blocked:
                self.blocked = True
                time.sleep(3)
            return made

    assert (await run_one(noop, with_lock(BlocksOnce(), ttl=2))).status == "succeeded"
