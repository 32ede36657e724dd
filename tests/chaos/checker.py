"""Holds the tasks' own log against the history."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import combinations

from tests.chaos.replica import TTL, graph_of


@dataclass
class Attempt:
    """One call of a task, from its own log. Times are the machine's monotonic clock."""

    id: str
    task: str
    instant: int
    pid: int
    version: int
    token: int
    inputs: dict
    at: float
    until: float = math.inf  # when it ended, or its process did
    finished: bool = False


@dataclass
class Evidence:
    graphs: int
    attempts: list
    history: list
    freezes: list  # (pid, from, until)
    crashes: list = field(default_factory=list)


def violations(evidence):
    """By kind, each broken promise."""
    found = {
        "duplicate": _duplicates(evidence),
        "order": _out_of_order(evidence),
        "overlap": (f"{a} and {b}" for a, b, excused in overlaps(evidence) if not excused),
        "no record": _unrecorded(evidence),
        "untrue record": _untrue(evidence),
        "crash": evidence.crashes,
    }
    return {kind: cases for kind, each in found.items() if (cases := list(each))}


def _grouped(attempts, key):
    groups = defaultdict(list)
    for attempt in attempts:
        groups[key(attempt)].append(attempt)
    return groups


def _by_instant(evidence):
    return _grouped(evidence.attempts, lambda attempt: (attempt.task, attempt.instant))


def _records(evidence):
    return {(run.task, int(run.scheduled_at.timestamp())): run for run in evidence.history}


def _duplicates(evidence):
    return (str(same) for same in _by_instant(evidence).values() if len(same) > 1)


def _out_of_order(evidence):
    by_id = {attempt.id: attempt for attempt in evidence.attempts}
    for version, attempts in _grouped(evidence.attempts, lambda a: a.version).items():
        graph = graph_of(version, evidence.graphs)
        for attempt in attempts:
            for name in graph[attempt.task][0]:
                given = by_id.get(attempt.inputs.get(name))
                if not (
                    given
                    and (given.task, given.instant, given.finished) == (name, attempt.instant, True)
                    and given.until <= attempt.at
                ):
                    yield f"{attempt} began with {given} for {name}"


def overlaps(evidence):
    """Pairs in which the smaller token was still at work, and whether a freeze excuses it."""
    for attempts in _grouped(evidence.attempts, lambda attempt: attempt.task).values():
        for stale, fresh in combinations(sorted(attempts, key=lambda a: a.token), 2):
            if stale.token == fresh.token:
                yield stale, fresh, False
            elif stale.until > fresh.at:
                # It was frozen past its lease before the other began, and stopped on waking.
                excused = any(
                    pid == stale.pid
                    and until - start >= TTL
                    and start < fresh.at
                    and stale.until < until + TTL
                    for pid, start, until in evidence.freezes
                )
                yield stale, fresh, excused


def _unrecorded(evidence):
    """Each task is due every second, for as long as a version that has it is at work."""
    spans = defaultdict(list)
    for version, attempts in _grouped(evidence.attempts, lambda a: a.version).items():
        instants = [attempt.instant for attempt in attempts]
        for task in graph_of(version, evidence.graphs):
            spans[task] += min(instants), max(instants)
    records, attempted = _records(evidence), _by_instant(evidence)
    # A catch-up, at either end, is for only those tasks that were behind.
    due = {(task, at) for task, ends in spans.items() for at in range(min(ends) + 1, max(ends))}
    return (f"{task} at {at}" for task, at in sorted((due | attempted.keys()) - records.keys()))


def _untrue(evidence):
    attempted = _by_instant(evidence)
    for key, run in _records(evidence).items():
        attempts = attempted.get(key, [])
        true = {
            "succeeded": any(a.finished and a.id == run.result for a in attempts),
            "skipped": not attempts,
            "missed": not attempts,
            "failed": not any(attempt.finished for attempt in attempts),
            "cancelled": True,  # a task may be cancelled just as it ends
            "lost": True,  # it says only that nobody knows
            "running": False,  # every replica has stopped
        }[run.status]
        if not true:
            yield f"{key} is recorded {run.status} ({run.reason}), and the log has {attempts}"
