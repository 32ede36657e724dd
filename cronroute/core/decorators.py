"""Adds a decorated function to a handler's tasks. Stacked decorators make one task."""

from collections.abc import Sequence
from copy import copy
from typing import Any

from cronroute.core.graph import Graph
from cronroute.core.node import Node
from cronroute.core.signature import name_of
from cronroute.core.task import Task, TaskOptions
from cronroute.schedule import parse_cron


def add_decorated(graph: Graph, name: str | None, new: Task, options: TaskOptions) -> None:
    with graph.lock:
        names = graph.names_of(new.fn)
        if name is None:
            name = names[0] if len(names) == 1 and new.listeners else name_of(new.fn)
        old = _stacked_under({each: graph.nodes[each] for each in names}, name, new)
        if old is None:
            graph.add(name, new)
            return
        task = _combined(old.task, new, options)
        task.follows = task.schedule is None and (old.follows or not new.listeners)
        if old.name == name:
            graph.replace(name, task)
        else:
            graph.remove(old.name)
            graph.add(name, task)


def _stacked_under(nodes: dict[str, Node], name: str, new: Task) -> Node | None:
    """Of the tasks that lower decorators made of its function, the one that this adds to."""
    if old := nodes.get(name):
        both_scheduled = new.schedule is not None and old.task.schedule is not None
        return old if new.listeners or old.only_listens or both_scheduled else None
    unnamed = nodes.get(name_of(new.fn))  # @task(name=...) above @on(...) renames it
    return unnamed if unnamed and unnamed.only_listens and not new.listeners else None


def _combined(lower: Task, upper: Task, options: TaskOptions) -> Task:
    """One task from two decorators. Where both give an option, the upper one's holds."""
    task = copy(lower)
    for option in options:
        setattr(task, option, getattr(upper, option))
    task.has_own_catch_up = lower.has_own_catch_up or upper.has_own_catch_up
    task.after = (*lower.after, *upper.after)
    task.middleware = (*upper.middleware, *lower.middleware)
    task.listeners += upper.listeners
    if upper.as_given is not None and lower.as_given is not None:
        if upper.timezone and lower.timezone:  # this refuses two different zones
            parse_cron([each for each in (upper.schedule, lower.schedule) if each])
        task.as_given, task.needs_binding = [*_parts(upper), *_parts(lower)], True
        task.timezone = upper.timezone or lower.timezone
    else:
        scheduled = lower if upper.as_given is None else upper
        task.schedule, task.as_given = scheduled.schedule, scheduled.as_given
        task.needs_binding = scheduled.needs_binding
        task.timezone = scheduled.timezone if task.schedule else upper.timezone or lower.timezone
    return task


def _parts(task: Task) -> Sequence[Any]:
    return task.as_given if isinstance(task.as_given, list | tuple) else [task.as_given]
