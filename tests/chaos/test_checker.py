from dataclasses import replace
from datetime import UTC, datetime

import pytest

from cronroute import Run
from tests.chaos.checker import Attempt, Evidence, violations
from tests.chaos.replica import graph_of


@pytest.fixture
def evidence():
    """Five flawless instants, with each task after the last."""
    attempts, history = [], []
    for instant in range(5):
        for place, (task, (after, _)) in enumerate(graph_of(1, 1).items()):
            at, name = 10 * instant + place, f"{task}@{instant}"
            inputs = {other: f"{other}@{instant}" for other in after}
            attempts.append(Attempt(name, task, instant, 7, 1, instant, inputs, at, at + 1, True))
            history.append(Run(task, datetime.fromtimestamp(instant, UTC), "succeeded", None, name))
    found = Evidence(1, attempts, history, [])
    assert violations(found) == {}
    return found


def attempt(evidence, name):
    return next(each for each in evidence.attempts if each.id == name)


def test_a_second_run_is_a_duplicate(evidence):
    again = replace(attempt(evidence, "slow@2"), id="again", token=9, at=90, until=91)
    evidence.attempts.append(again)
    assert list(violations(evidence)) == ["duplicate"]


@pytest.mark.parametrize(
    "change", [{"at": 22}, {"inputs": {}}, {"inputs": {"join.0": "join.0@1"}}], ids=str
)
def test_a_task_needs_its_own_instants_finished_dependencies(evidence, change):
    vars(attempt(evidence, "publish.0@2")).update(change)
    assert list(violations(evidence)) == ["order"]


@pytest.mark.parametrize(
    ("freezes", "excused"),
    [
        ([(7, 20.5, 31)], True),
        ([], False),
        ([(8, 20.5, 31)], False),  # another process
        ([(7, 29, 31)], False),  # within its lease
        ([(7, 5, 15)], False),  # long before
        ([(7, 30.5, 40)], False),  # only after the other had begun
    ],
)
def test_only_a_frozen_holder_may_overlap(evidence, freezes, excused):
    attempt(evidence, "slow@2").until = 31.5
    evidence.freezes = freezes
    assert list(violations(evidence)) == ([] if excused else ["overlap"])


@pytest.mark.parametrize("token", [1, 0.5])
def test_tokens_must_grow(evidence, token):
    attempt(evidence, "slow@2").token = token
    assert list(violations(evidence)) == ["overlap"]


def test_every_instant_needs_a_record(evidence):
    evidence.attempts.remove(attempt(evidence, "slow@2"))
    evidence.history = [run for run in evidence.history if run.result != "slow@2"]
    assert violations(evidence) == {"no record": ["slow at 2"]}


@pytest.mark.parametrize(
    "change",
    [{"status": s} for s in ("missed", "skipped", "failed", "running")] + [{"result": "other"}],
    ids=str,
)
def test_a_record_must_agree_with_the_log(evidence, change):
    evidence.history[0] = replace(evidence.history[0], **change)
    assert list(violations(evidence)) == ["untrue record"]
