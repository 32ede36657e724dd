"""What a replica takes as proof that the store has lost data."""

import asyncio

import pytest

from cronroute.fleet.format import NOBODY, TaskRows, write_head
from cronroute.fleet.progress import Progress, Watch
from cronroute.stores import Change
from tests.support import MINUTELY, Fleet, virtual


def progress(seen):
    head = None if seen is None else write_head(seen, seen, 0, 1, NOBODY)
    return Progress(TaskRows("a"), head, None, 10, 200, 200)


@pytest.mark.parametrize(
    ("was_saved", "seen_afterwards", "is_loss"),
    [(False, 100, False), (False, None, True), (True, 100, True), (True, 101, False)],
)
def test_a_write_that_was_only_read_may_be_dropped_by_a_failover(
    was_saved, seen_afterwards, is_loss
):
    watch = Watch(served_since=0)
    committed = progress(101)
    committed.watch = watch
    committed.confirm(was_saved)
    assert (watch.stored_seen > progress(seen_afterwards).head.seen) == is_loss


@virtual
async def test_a_wiped_run_is_not_called_missed_after_a_slow_clock_has_started_afresh():
    fleet = Fleet()
    fleet.add("a", MINUTELY)
    winner, _, _ = (fleet.serve(ahead=seconds) for seconds in (59, 58, -40))
    await asyncio.sleep(150)
    assert fleet.ran("a")[-1] == 3
    await winner.stop()
    await fleet.store.write([Change({}, dict.fromkeys(fleet.store._rows), {})])
    # The slow one now takes minute 2. The other has only read of 3, and takes 4.
    await asyncio.sleep(40)
    assert await fleet.past("a") == [(2, "succeeded"), (4, "succeeded")]
    assert fleet.news == []
    await fleet.stop()
