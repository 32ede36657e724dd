"""Turns the tasks that are due into groups that `after` joins, each in the order it runs."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

from cronroute.core.graph import in_order, reachable
from cronroute.core.node import Node


class Job(NamedTuple):
    """A task, with only those of its dependencies and dependents that are due with it."""

    node: Node
    after: tuple[str, ...]
    dependents: list[Job]

    def __repr__(self) -> str:
        return f"<Job {self.node.name!r}>"


Group = list[Job]


def with_followers(nodes: Iterable[Node], only: Container[str] | None = None) -> dict[str, Node]:
    """These tasks, and each scheduleless one whose dependencies are all among them."""
    due = {node.name: node for node in nodes}
    lacking: dict[str, int] = {}
    queue = list(due.values())
    for node in queue:
        for name, dependent in node.dependents.items():
            if dependent.follows and name not in due and (only is None or name in only):
                lacking[name] = lacking.get(name, len(dependent.after)) - 1
                if not lacking[name]:
                    due[name] = dependent
                    queue.append(dependent)
    return due


def groups_of(due: Mapping[str, Node]) -> list[Group]:
    """Split the tasks into groups with no edge between them."""
    jobs = {
        name: Job(node, node.after and tuple(d for d in node.after if d in due), [])
        for name, node in due.items()
    }
    for job in jobs.values():
        for name in job.after:
            jobs[name].dependents.append(job)

    def neighbours(node: Node) -> list[Node]:
        _, after, dependents = jobs[node.name]
        return [due[name] for name in after] + [job.node for job in dependents]

    groups, placed = [], set[str]()
    for name, job in jobs.items():
        if not job.after and not job.dependents:
            groups.append([job])
        elif name not in placed:
            joined = reachable(job.node, neighbours)
            edges = {node.name: jobs[node.name].after for node in joined}
            placed.update(edges)
            groups.append([jobs[member] for member in in_order(edges)])
    return groups
