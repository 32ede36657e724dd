import asyncio

import pytest

from cronroute.errors import ValidationError
from cronroute.stores import Change, D1Store, Scan
from tests.stores.calls import put
from tests.stores.stand_ins import D1Binding


def test_the_number_of_queries_does_not_grow_with_the_call():
    binding = D1Binding()
    put(D1Store(binding), "a/1", "x")
    binding.queries = 0
    store, keys = D1Store(binding), [f"f{n}/1" for n in range(1000)]
    asyncio.run(store.write([Change({key: None}, {key: "x"}, {}) for key in keys]))
    asyncio.run(store.read(keys))
    asyncio.run(store.scan([Scan(f"f{n}/", f"f{n}0", n + 1, True) for n in range(1000)]))
    assert binding.queries == 4 + 1 + 10


@pytest.mark.parametrize(("ttl", "small"), [(3600, 10), (-1, 500)])
def test_the_work_does_not_grow_with_the_table(ttl, small):
    def steps(size):
        binding, counted = D1Binding(), []
        store = D1Store(binding)
        rows = {f"a/{n:05}": "x" for n in range(size)}
        asyncio.run(store.write([Change({}, rows, dict.fromkeys(list(rows)[::2], ttl))]))
        binding.database.set_progress_handler(lambda: counted.append(1), 1)
        asyncio.run(store.read(["a/00003"]))
        asyncio.run(store.scan([Scan("a/", "a0", 2, True), Scan("a/", "a0", 2, False)]))
        asyncio.run(store.write([Change({"a/00003": "x"}, {"a/00003": None, "b/1": "x"}, {})]))
        return len(counted)

    assert steps(5000) < 1.1 * steps(small)


def test_a_failure_is_not_taken_for_an_empty_database():
    binding = D1Binding()
    binding.database.execute("CREATE TABLE cronroute (other)")
    with pytest.raises(RuntimeError, match="no such column"):
        asyncio.run(D1Store(binding).read(["a/1"]))


def test_what_is_no_binding_is_refused():
    with pytest.raises(ValidationError, match=r"env\.DB"):
        D1Store("DB")
