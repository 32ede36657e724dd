"""The short chaos run."""

from signal import SIGTERM

import pytest

from tests.chaos.checker import Evidence, overlaps, violations
from tests.chaos.faults import run
from tests.servers import wait_until


def test_a_fleet_on_redis_keeps_its_promises(tmp_path):
    evidence = run("redis", tmp_path, graphs=2)
    assert violations(evidence) == {}
    # The faults did strike.
    assert {"succeeded", "skipped", "lost", "missed"} <= {run.status for run in evidence.history}
    assert any(excused for *_, excused in overlaps(evidence))
    assert {attempt.version for attempt in evidence.attempts} == {1, 2}


def test_a_fleet_keeps_its_promises_through_sentinel_failovers(tmp_path):
    assert violations(run("sentinel", tmp_path, graphs=2, faults=[])) == {}


@pytest.mark.parametrize(("part", "violation"), [("claim", "duplicate"), ("lease", "overlap")])
def test_the_checker_fails_a_fleet_with_a_part_switched_off(tmp_path, part, violation):
    def leave_the_late_one(fleet):
        def so_far():
            return violations(Evidence(2, list(fleet.attempts()), history=[], freezes=[]))

        wait_until(lambda: fleet.wait_for_start("left.0") != 2, "an early replica to run")
        fleet.stop(SIGTERM, 0, 1)  # so that their leases don't hold the late replica back
        wait_until(lambda: violation in so_far(), f"the first {violation}")
        fleet.start(0, 1)

    evidence = run("sqlite", tmp_path, graphs=2, faults=[leave_the_late_one], switch_off=part)
    assert violation in violations(evidence)
