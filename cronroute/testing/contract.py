"""The checks that every store passes."""

import asyncio
import random
import string
from collections.abc import Awaitable, Callable, Coroutine
from datetime import UTC, datetime, timedelta
from typing import Any

from cronroute import Context, CronHandler, Task, Tick
from cronroute.runtime.threads import HAS_THREADS
from cronroute.stores import Change, Scan, Store

_Check = Callable[[Any, Store], Coroutine[Any, Any, None]]

_SOON = 0.3  # seconds: a ttl that a check waits out
_LATE = 3600.0
_TASK = "café/{sync} *"
_NAME_CHARACTERS = [chr(code) for code in range(32, 127) if chr(code) != "/"]


def _test(check: _Check) -> Callable[["StoreContract"], None]:
    """A plain test method, so that it needs no pytest plug-in."""

    def test(self: "StoreContract") -> None:
        self.run(check(self, self.make_store()))

    test.check = check  # type: ignore[attr-defined]
    return test


def _same(found: object, expected: object) -> None:
    assert found == expected, f"Expected {expected!r:.500}, but the store gave {found!r:.500}"


async def _put(store: Store, rows: dict[str, Any], ttl: dict[str, float] | None = None) -> None:
    _same(await store.write([Change({}, rows, ttl or {})]), [True])


async def _rows(store: Store, folder: str, limit: int = 10**6) -> list[tuple[str, str]]:
    return (await store.scan([Scan(f"{folder}/", f"{folder}0", limit, False)]))[0]


async def _expiry_of(store: Store, key: str) -> None:
    for _ in range(600):
        if await store.read([key]) == [None]:
            return
        await asyncio.sleep(0.05)
    raise AssertionError(f"The row {key!r} never expired.")


class StoreContract:
    """The checks that every store passes. Subclass it and define `make_store`.

    pytest collects a subclass whose name starts with "Test". `check_all` runs it without pytest.

    Example:
        >>> from cronroute.stores import MemoryStore
        >>> class TestMyStore(StoreContract):
        ...     def make_store(self):
        ...         return MemoryStore()
        >>> TestMyStore().test_starts_empty()
    """

    atomic = True
    """False for a store with no atomic write: races between callers then go unchecked."""

    def make_store(self) -> Store:
        """A new, empty store."""
        raise NotImplementedError

    def run(self, check: Coroutine[Any, Any, None]) -> None:
        """Run `check`, a coroutine, to its end. Override it to use another event loop."""
        asyncio.run(check)

    async def check_all(self) -> None:
        """Run every check on the current event loop, and raise at the first that fails."""
        for name in dir(self):
            if check := getattr(getattr(self, name), "check", None):
                await check(self, self.make_store())

    @_test
    async def test_starts_empty(self, store: Store) -> None:
        assert isinstance(store, Store), "A store has keep, any_loop, read, scan and write."
        _same(await store.read(["a/1", "b/1"]), [None, None])
        _same(await _rows(store, "a"), [])
        _same([await store.read([]), await store.scan([]), await store.write([])], [[], [], []])

    @_test
    async def test_puts_replaces_and_deletes(self, store: Store) -> None:
        await _put(store, {"a/1": "one", "a/2": "two", "b/1": "three"})
        await _put(store, {"a/1": "new", "a/2": None, "a/3": None})
        _same(await store.read(["b/1", "a/2", "a/1", "b/1"]), ["three", None, "new", "three"])
        _same(await _rows(store, "a"), [("a/1", "new")])

    @_test
    async def test_a_change_needs_all_its_expectations(self, store: Store) -> None:
        await _put(store, {"a/1": "one", "a/2": "", "a/3": "kept"})
        wrongs: list[dict[str, str | None]] = [{"a/1": None}, {"a/1": "ONE"}, {"a/1": "one "}]
        wrongs += [{"a/2": None}, {"c/1": ""}, {"c/1": "one"}]
        right = {"a/1": "one", "a/2": "", "c/1": None}
        for wrong in wrongs:
            change = Change({**right, **wrong}, {"a/3": None, "b/1": "made"}, {})
            _same(await store.write([change]), [False])
        _same(await store.read(["a/3", "b/1"]), ["kept", None])
        _same(await store.write([Change(right, {"a/1": "next", "b/1": "made"}, {})]), [True])
        _same(await store.read(["a/1", "b/1"]), ["next", "made"])

    @_test
    async def test_the_changes_of_one_call_stand_alone(self, store: Store) -> None:
        await _put(store, {"a/shared": "x"})
        changes = [
            Change({"a/shared": "x"}, {"a/1": "one"}, {}),
            Change({"a/shared": "y"}, {"a/2": "two"}, {"a/2": _LATE}),
            Change({"a/shared": "x"}, {}, {}),
            Change({"a/shared": None}, {}, {}),
            Change({}, {"a/3": "three"}, {}),
        ]
        _same(await store.write(changes), [True, False, True, False, True])
        _same(await store.read(["a/1", "a/2", "a/3"]), ["one", None, "three"])

    @_test
    async def test_scans_keep_their_bounds_order_and_limit(self, store: Store) -> None:
        rows = [(f"a/{name}", name) for name in ("10", "9", "B", "_", "a", "a ", "~")]
        await _put(store, {**dict(reversed(rows)), "a./1": "", "a0/1": "", "A/1": "", "aa/1": ""})
        scans = {
            Scan("a/", "a0", 100, False): rows,
            Scan("a/", "a0", 2**63 - 1, True): rows[::-1],
            Scan("a/", "a0", 2, False): rows[:2],
            Scan("a/", "a0", 3, False): rows[:3],
            Scan("a/", "a0", 1, True): rows[-1:],
            Scan("a/", "a0", 0, False): [],
            Scan("a/9", "a/a", 100, False): rows[1:4],
            Scan("a/9", "a/a", 100, True): rows[1:4][::-1],
            Scan("a/a", "a/a", 100, False): [],
            Scan("a/a", "a/9", 100, True): [],
            Scan("b/", "b0", 100, True): [],
        }
        _same(await store.scan(list(scans)), list(scans.values()))

    @_test
    async def test_keys_and_values_are_data(self, store: Store) -> None:
        texts = ["", " ", "0", "007", "1e3", "null", "false", "[]", '{"a": "\\u0041"}', "'; --"]
        texts += ["%", "*", "{a}", "$.a", "__proto__", "".join(_NAME_CHARACTERS)]
        texts += ["x" * 5000 + "a", "x" * 5000 + "b"]
        rows = {f"f{text}/n{text}": text for text in texts}
        rows["long/value"] = string.printable * 1000
        _same(
            await store.write([Change({key: None}, {key: rows[key]}, {}) for key in rows]),
            [True] * len(rows),
        )
        _same(await store.read(list(rows)), list(rows.values()))
        for key, value in rows.items():
            _same(await _rows(store, key.partition("/")[0]), [(key, value)])
        _same(await store.write([Change({**rows}, dict.fromkeys(rows), {})]), [True])
        _same(await store.read(list(rows)), [None] * len(rows))

    @_test
    async def test_an_expired_row_is_absent(self, store: Store) -> None:
        rows = {"a/1": "short", "a/2": "long", "a/3": "endless"}
        await _put(store, rows, {"a/1": _SOON, "a/2": _LATE})
        await _expiry_of(store, "a/1")
        _same(await _rows(store, "a", limit=2), [("a/2", "long"), ("a/3", "endless")])
        _same(await store.write([Change({"a/1": "short"}, {"a/1": "renewed"}, {})]), [False])
        _same(await store.write([Change({"a/1": None}, {"a/1": "taken"}, {})]), [True])
        _same(await _rows(store, "a", limit=1), [("a/1", "taken")])

    @_test
    async def test_a_put_replaces_the_expiry(self, store: Store) -> None:
        rows = {"a/cleared": "x", "a/extended": "x"}
        await _put(store, {**rows, "a/cut": "x"}, {**dict.fromkeys(rows, _SOON), "a/cut": _LATE})
        await _put(store, {**rows, "a/cut": "x"}, {"a/extended": _LATE, "a/cut": _SOON})
        await _expiry_of(store, "a/cut")
        await _put(store, {"b/1": "x"})
        _same(await _rows(store, "a"), list(rows.items()))

    @_test
    async def test_many_rows_may_expire_at_once(self, store: Store) -> None:
        rows = {f"a/{n:04}": "short" for n in range(1000)}
        await _put(store, {**rows, "a/0500x": "endless"}, dict.fromkeys(rows, _SOON))
        await _expiry_of(store, "a/0999")
        scans = [Scan("a/", "a0", 2, descending) for descending in (False, True)]
        _same(await store.scan(scans), [[("a/0500x", "endless")]] * 2)
        changes = [Change({"a/0998": "short"}, {}, {}), Change({"a/0999": None}, {"b/1": "x"}, {})]
        _same(await store.write(changes), [False, True])

    @_test
    async def test_long_keys_keep_their_order(self, store: Store) -> None:
        start = "a/" + random.Random(1).randbytes(3000).hex()  # it doesn't compress
        rows = [(start + end, end) for end in ("", "1", "10", "2", "B", "a")]
        await _put(store, dict(reversed(rows)))
        scans = [Scan("a/", "a0", 3, False), Scan(start + "1", start + "a", 3, True)]
        _same(await store.scan(scans), [rows[:3], rows[4:1:-1]])

    @_test
    async def test_large_calls(self, store: Store) -> None:
        rows = {f"f{n % 20}/{n:012}": f"{n:100}" for n in range(20_000)}
        _same(await store.write([Change(dict.fromkeys(rows), {**rows}, {})]), [True])
        _same(await store.read(list(rows)), list(rows.values()))
        _same(len(await _rows(store, "f0")), 1000)
        some = list(rows.items())[:2000]
        scans = [Scan(key, key.partition("/")[0] + "0", 1, False) for key, _ in some]
        _same(await store.scan(scans), [[row] for row in some])
        changes = [
            Change({key: "1" if n % 3 else value}, {key: None}, {})
            for n, (key, value) in enumerate(some)
        ]
        _same(await store.write(changes), [n % 3 == 0 for n in range(2000)])
        await _put(store, dict.fromkeys(rows))
        _same(await _rows(store, "f1"), [])

    @_test
    async def test_agrees_with_a_dict(self, store: Store) -> None:
        chance, model = random.Random(1), dict[str, str]()
        keys = [f"{folder}/{name}" for folder in "ab" for name in "123456"]
        for _ in range(30):
            picked = chance.sample(keys, 9)
            changes = [
                Change(
                    {key: chance.choice([model.get(key)] * 3 + ["x", None]) for key in three[:2]},
                    {key: chance.choice(["x", "y", "", None]) for key in three[1:]},
                    {},
                )
                for three in (picked[:3], picked[3:6], picked[6:])
            ]
            made = [all(model.get(k) == v for k, v in c.expect.items()) for c in changes]
            _same(await store.write(changes), made)
            puts = [row for c, ok in zip(changes, made, strict=True) if ok for row in c.put.items()]
            model = {k: v for k, v in {**model, **dict(puts)}.items() if v is not None}
            _same(await _rows(store, "a") + await _rows(store, "b"), sorted(model.items()))

    @_test
    async def test_racing_callers_lose_no_update(self, store: Store) -> None:
        if self.atomic:
            await _race(store, in_threads=False)

    @_test
    async def test_any_loop_may_call(self, store: Store) -> None:
        if self.atomic and store.any_loop:
            await _race(store, in_threads=HAS_THREADS)

    @_test
    async def test_a_task_runs_once_per_instant(self, store: Store) -> None:
        ran: list[int] = []

        async def note(ctx: Context[Any]) -> None:
            ran.append(ctx.scheduled_at.minute)

        replicas = [_replica(store, note) for _ in range(3 if self.atomic else 1)]
        for minute in (2, 1, 2, 3, 1):
            await asyncio.gather(*(replica(_tick(minute)) for replica in replicas))
        _same(ran, [2, 1, 3])

    @_test
    async def test_runs_do_not_overlap(self, store: Store) -> None:
        tokens: list[int] = []

        async def tick_elsewhere(ctx: Context[Any]) -> None:
            assert ctx.lease
            tokens.append(ctx.lease.token)
            if len(tokens) == 1:
                await _replica(store, tick_elsewhere)(_tick(2))

        handler = _replica(store, tick_elsewhere)
        await handler(_tick(1))
        await handler(_tick(3))
        _same(
            [run.status for run in await handler.history()], ["succeeded", "skipped", "succeeded"]
        )
        assert len(tokens) == 2 and tokens[0] < tokens[1], f"The tokens were {tokens}."

    @_test
    async def test_history_keeps_the_latest_instants(self, store: Store) -> None:
        async def nothing(ctx: Context[Any]) -> None:
            pass

        store.keep = 3
        for minute in range(5):
            await _replica(store, nothing)(_tick(minute))
        history = await CronHandler(store=store).history()
        kept = [(run.task, run.scheduled_at) for run in history]
        _same(kept, [(_TASK, _tick(minute).at) for minute in (4, 3, 2)])
        _same((await _replica(store, nothing)(_tick(0)))[_TASK].status, "skipped")


def _replica(store: Store, fn: Callable[[Context[Any]], Awaitable[object]]) -> CronHandler[Any]:
    return CronHandler({_TASK: Task(fn, "* * * * *")}, store=store)


def _tick(minute: int) -> Tick:
    return Tick(cron="* * * * *", at=datetime(2025, 1, 1, tzinfo=UTC) + timedelta(minutes=minute))


async def _race(store: Store, *, in_threads: bool) -> None:
    async def add_five() -> None:
        added = 0
        while added < 5:
            count, copy = await store.read(["a/count", "b/copy"])
            assert count == copy, "A read saw half of a change."
            await asyncio.sleep(0)
            after = str(int(count or 0) + 1)
            change = Change({"a/count": count}, {"a/count": after, "b/copy": after}, {})
            added += (await store.write([change]))[0]

    racers = [add_five() for _ in range(6)]
    await asyncio.gather(*(asyncio.to_thread(asyncio.run, r) if in_threads else r for r in racers))
    _same(await store.read(["a/count"]), ["30"])
