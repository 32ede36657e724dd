"""A handler's tasks, the edges between them, and the checks that they can all run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from datetime import tzinfo
from difflib import get_close_matches
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter

from cronroute.core.node import Bucket, Node
from cronroute.core.task import Dependency, Task, name_of
from cronroute.core.triggers import check_name
from cronroute.errors import ValidationError
from cronroute.middleware.stack import Middleware
from cronroute.schedule import Schedule, parse_cron


class Graph:
    """Until `validate`, tasks come in any order. From then on each change is checked."""

    def __init__(
        self,
        middleware: Sequence[Middleware],
        zone: tzinfo,
        check_timing: Callable[[Node], None],
    ) -> None:
        self.nodes: dict[str, Node] = {}
        self.tasks: dict[str, Task] = {}
        self.buckets: dict[Schedule, Bucket] = {}
        self.finer: dict[Bucket, None] = {}  # those that whole minutes can't serve
        self.listening: dict[str, dict[str, Node]] = {}  # by the event's source
        self.validated = False
        self._middleware = middleware
        self._check_timing = check_timing
        self._in_zone = lru_cache(1024)(lambda text: parse_cron(text, timezone=zone))
        self._names: dict[object, dict[str, None]] = {}  # by function
        self._duplicates: set[str] = set()

    def add(self, name: str, task: Task, *, follows: bool, replace: bool = False) -> Node:
        check_name(name, "A task's name")
        if task.schedule is not None and task.schedule.timezone is None:
            in_zone = self._in_zone(str(task.schedule))
            task = copy(task)
            task.schedule = in_zone
        node = Node(name, task, self._middleware, follows)
        old = self.nodes.get(name)
        if old and not replace:
            if self.validated:
                raise _duplicate(name)
            self._duplicates.add(name)
            return old
        if self.validated:
            node.after = self._resolve(node)
            if name in node.after:
                raise _cycle([name, name])
            self._derive(node)
        if old:
            self._drop(old)
        self._insert(node)
        return node

    def remove(self, name: str) -> Node:
        node = self.named(name)
        self._drop(node)
        self._duplicates.discard(name)
        return node

    def named(self, name: str, context: str = "") -> Node:
        if isinstance(name, str) and name in self.nodes:
            return self.nodes[name]
        close = get_close_matches(str(name)[:100], list(self.nodes)[:1000], n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise ValidationError(f"{context}There is no task named {name!r:.60}.{hint}")

    def names_of(self, fn: object) -> list[str]:
        return list(self._names.get(_identity(fn), ()))

    def validate(self) -> None:
        if self.validated:
            return
        if self._duplicates:
            raise _duplicate(min(self._duplicates))
        edges = {}
        for node in self.nodes.values():
            if node.task.after:
                edges[node.name] = node.after = self._resolve(node)
            else:
                self._derive(node)
        for name in in_order(edges):
            if name in edges:
                self._derive(self.nodes[name])
        for name in edges:
            self._link(self.nodes[name])
        self.validated = True

    def _insert(self, node: Node) -> None:
        name, task = node.name, node.task
        self.nodes[name], self.tasks[name] = node, task
        self._names.setdefault(_identity(task.fn), {})[name] = None
        if task.schedule is not None:
            node.bucket = self.buckets.setdefault(task.schedule, Bucket(task.schedule))
            node.bucket.nodes[name] = node
            if task.schedule.seconds != (0,):
                self.finer[node.bucket] = None
        for listener in task.listeners:
            self.listening.setdefault(listener.source, {})[name] = node
        if self.validated:
            self._link(node)

    def _link(self, node: Node) -> None:
        for name in node.after:
            self.nodes[name].dependents[node.name] = node

    def _drop(self, node: Node) -> None:
        name = node.name
        if node.dependents:
            raise ValidationError(
                f"{name!r} can't be removed or changed while"
                f" {next(iter(node.dependents))!r} runs after it."
            )
        del self.nodes[name], self.tasks[name]
        _discard(self._names, _identity(node.task.fn), name)
        for listener in node.task.listeners:
            _discard(self.listening, listener.source, name)
        if node.bucket:
            del node.bucket.nodes[name]
            if not node.bucket.nodes:
                del self.buckets[node.bucket.schedule]
                self.finer.pop(node.bucket, None)
        if self.validated:
            for dependency in node.after:
                del self.nodes[dependency].dependents[name]

    def _resolve(self, node: Node) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self._name_for(node, d) for d in node.task.after))

    def _name_for(self, node: Node, dependency: Dependency) -> str:
        if isinstance(dependency, str):
            if dependency != node.name and dependency not in self.nodes:
                self.named(dependency, f"{node.name!r} runs after an unknown task. ")
            return dependency
        names = self.names_of(dependency)
        if len(names) != 1:
            problem = f"is the function of {names}: give a name" if names else "isn't a task here"
            raise ValidationError(
                f"{node.name!r} runs after {name_of(dependency)}, which {problem}."
            )
        return names[0]

    def _derive(self, node: Node) -> None:
        node.derive([self.nodes[name] for name in node.after])
        self._check_timing(node)


def in_order(edges: dict[str, Sequence[str]] | dict[str, tuple[str, ...]]) -> Iterator[str]:
    """Each name after those it depends on, ties by name."""
    sorter = TopologicalSorter(edges)
    try:
        sorter.prepare()
    except CycleError as error:
        raise _cycle(error.args[1]) from None
    while ready := sorter.get_ready():
        yield from sorted(ready)
        sorter.done(*ready)


def _identity(fn: object) -> object:
    # Bound methods are equal without being the same object. Callable dataclasses may have no hash.
    return fn if hasattr(fn, "__self__") else id(fn)


def _discard(index: dict, key: object, name: str) -> None:  # type: ignore[type-arg]
    if key in index:
        index[key].pop(name, None)
        if not index[key]:
            del index[key]


def _duplicate(name: str) -> ValidationError:
    return ValidationError(
        f"Duplicate task name {name!r}: a task has one schedule, so give another `name=`."
    )


def _cycle(path: Iterable[str]) -> ValidationError:
    return ValidationError(f"`after` makes a cycle: {' -> '.join(path)}. Remove one of its edges.")
