import pytest

from cronroute.fleet.decision import Decision, Standing, decide
from cronroute.fleet.format import FOR_DELAY, FOR_PLACE

FREE = Standing()
TOO_OLD = Standing(is_too_old=True)
MISSED = Standing("missed")
RUNNING = Standing("running")
NO_PLACE = Standing("running", FOR_PLACE)
DELAYED = Standing("running", FOR_DELAY)
SUCCEEDED, FAILED, SKIPPED, LOST, CANCELLED = (
    Standing(status, claimed_at=100)
    for status in ("succeeded", "failed", "skipped", "lost", "cancelled")
)
TAKE, CATCH_UP, REPEAT, STAND_BY, REFUSE = (
    Decision[name] for name in ("TAKE", "CATCH_UP", "REPEAT", "STAND_BY", "REFUSE")
)


@pytest.mark.parametrize(
    ("standings", "usually", "without_a_place", "if_idempotent"),
    [
        ([FREE], TAKE, TAKE, TAKE),
        ([FREE, FREE], TAKE, TAKE, TAKE),
        ([FREE._replace(is_overtaken=True)], TAKE, TAKE, TAKE),  # a late tick
        ([FREE, MISSED], TAKE, TAKE, TAKE),
        ([MISSED, MISSED], CATCH_UP, CATCH_UP, CATCH_UP),
        ([TOO_OLD], REFUSE, REFUSE, REFUSE),
        ([FREE, TOO_OLD], REFUSE, REFUSE, REFUSE),
        ([LOST, TOO_OLD], REFUSE, REFUSE, REFUSE),
        ([NO_PLACE, NO_PLACE], TAKE, STAND_BY, TAKE),
        ([NO_PLACE, FREE], REFUSE, REFUSE, REFUSE),
        ([NO_PLACE, RUNNING], REFUSE, REFUSE, REFUSE),
        ([DELAYED], REFUSE, REFUSE, REFUSE),
        ([RUNNING], REFUSE, REFUSE, REFUSE),
        ([SUCCEEDED], REFUSE, REFUSE, REFUSE),
        ([SUCCEEDED, FREE], REFUSE, REFUSE, REFUSE),
        ([SUCCEEDED, MISSED], REFUSE, REFUSE, REFUSE),
        ([FAILED], REFUSE, REFUSE, REFUSE),
        ([SKIPPED], REFUSE, REFUSE, REFUSE),
        ([LOST], REFUSE, REFUSE, REPEAT),
        ([CANCELLED], REFUSE, REFUSE, REPEAT),
        ([SUCCEEDED, LOST, SKIPPED], REFUSE, REFUSE, REPEAT),
        ([LOST, RUNNING], REFUSE, REFUSE, REFUSE),
        ([LOST, FAILED], REFUSE, REFUSE, REFUSE),
        ([LOST._replace(claimed_at=99)], REFUSE, REFUSE, REFUSE),
        ([LOST, FREE._replace(is_overtaken=True)], REFUSE, REFUSE, REFUSE),
    ],
)
def test_who_gets_a_group(standings, usually, without_a_place, if_idempotent):
    for ordered in (standings, standings[::-1]):
        assert decide(ordered, has_place=True, repeat_since=None) is usually
        assert decide(ordered, has_place=False, repeat_since=None) is without_a_place
        assert decide(ordered, has_place=True, repeat_since=100) is if_idempotent
