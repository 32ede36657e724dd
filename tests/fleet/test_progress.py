"""What a replica takes as proof that the store has lost data."""

import pytest

from cronroute.fleet.format import NOBODY, TaskRows, write_head
from cronroute.fleet.progress import Progress, Watch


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
