import asyncio

import pytest

from cronroute import CronHandler, Event
from cronroute.errors import StoreUnavailable, ValidationError
from cronroute.stores import Change, KVStore
from cronroute.stores.protocol import CALL_LIMIT
from tests.stores.stand_ins import KVBinding, run_without_waiting


def setting(key, value="x", ttl=None):
    return [Change({}, {key: value}, {key: ttl} if ttl else {})]


def test_stores_made_anew_take_turns_and_space_their_writes():
    async def check():
        binding, keys = KVBinding(), [f"a/{n}" for n in range(4)]
        await asyncio.gather(*(KVStore(binding).write(setting(key)) for key in keys))
        assert await KVStore(binding).read(keys) == ["x"] * 4

    run_without_waiting(check())


def test_calls_that_wait_for_a_folder_share_one_write():
    async def check():
        binding, keys = KVBinding(), [f"a/{n}" for n in range(50)]
        store = KVStore(binding)
        await store.write(setting("a/first"))
        claims = [[Change({"a/lock": None}, {"a/lock": key}, {})] for key in keys]
        async with asyncio.timeout(CALL_LIMIT):
            calls = claims + list(map(setting, keys))
            made = await asyncio.gather(*(KVStore(binding).write(call) for call in calls))
        assert made == [[True]] + [[False]] * 49 + [[True]] * 50
        assert await store.read(keys) == ["x"] * 50
        assert binding.writes == 2

    run_without_waiting(check())


def test_two_bindings_never_share_a_write():
    async def check():
        one, other = KVStore(KVBinding()), KVStore(KVBinding())
        await asyncio.gather(one.write(setting("a/1")), other.write(setting("b/1")))
        assert await one.read(["a/1", "b/1"]) == ["x", None]
        assert await other.read(["a/1", "b/1"]) == [None, "x"]

    run_without_waiting(check())


def test_a_burst_of_events_waits_its_turn_and_does_not_fail():
    async def check():
        binding = KVBinding()
        handler = CronHandler(store=lambda env: KVStore(binding))
        handler.on("shop", task="ship")(lambda: None)
        await asyncio.gather(*(handler(Event("shop", "order", id=str(n))) for n in range(20)))
        assert [run.status for run in await handler.history()] == ["succeeded"] * 20

    run_without_waiting(check())


def test_a_change_that_alters_nothing_writes_nothing():
    async def check():
        binding = KVBinding()
        store = KVStore(binding)
        await store.write(setting("a/1"))
        assert await store.write(setting("a/1") + setting("b/1", None)) == [True, True]
        assert await store.write([Change({"a/1": None}, {"a/1": "y"}, {})]) == [False]
        assert binding.writes == 1

    run_without_waiting(check())


def test_a_value_goes_when_all_its_rows_have():
    async def check():
        binding = KVBinding()
        store = KVStore(binding)
        await store.write(setting("a/1", ttl=5) + setting("b/1", ttl=99.5) + setting("c/1"))
        await store.write(setting("c/2", ttl=5) + setting("d/1"))
        assert list(binding.ttls.values()) == [60, 100, None, None]
        await store.write(setting("d/1", None))
        assert list(binding.values) == ["cronroute:a", "cronroute:b", "cronroute:c"]

    run_without_waiting(check())


def test_a_plain_binding_that_gives_bytes():
    class Plain(dict):
        delete = dict.pop

        def put(self, key, value):
            self[key] = value.encode()

    async def check():
        store = KVStore(Plain())
        await store.write(setting("a/1", ttl=5))
        assert await store.read(["a/1"]) == ["x"]
        await asyncio.sleep(5.1)
        assert await store.read(["a/1"]) == [None]

    run_without_waiting(check())


def test_a_failed_or_cancelled_write_fails_all_who_shared_it_and_blocks_nobody():
    async def check():
        binding = KVBinding()
        store, put = KVStore(binding), binding.put
        binding.put = lambda *_: asyncio.sleep(1000)
        first, second = (asyncio.create_task(store.write(setting(k))) for k in ("a/1", "a/2"))
        await asyncio.sleep(3)
        first.cancel()
        with pytest.raises(StoreUnavailable, match="interrupted"):
            await second
        binding.put = lambda *_: 1 / 0
        with pytest.raises(ZeroDivisionError):
            await store.write(setting("a/1"))
        binding.put = put
        async with asyncio.timeout(CALL_LIMIT):
            assert await store.write(setting("a/1")) == [True]

    run_without_waiting(check())


def test_a_call_that_never_ends_does_not_block_later_ticks():
    async def check():
        stuck = KVBinding()
        stuck.get = lambda key: asyncio.Future()
        abandoned = asyncio.create_task(KVStore(stuck).read(["a/1"]))
        await asyncio.sleep(60)
        async with asyncio.timeout(CALL_LIMIT):
            assert await KVStore(KVBinding()).read(["a/1"]) == [None]
        abandoned.cancel()
        await asyncio.wait([abandoned])

    run_without_waiting(check())


def test_what_is_no_binding_is_refused():
    with pytest.raises(ValidationError, match="get, put and delete"):
        KVStore({})


def test_a_binding_with_no_rate_limit_is_never_waited_for():
    class Unlimited(dict):
        put, delete = dict.__setitem__, dict.pop

    async def check():
        store = KVStore(Unlimited())
        async with asyncio.timeout(0.5):
            for n in range(20):
                assert await store.write(setting("a/1", str(n))) == [True]

    run_without_waiting(check())
