"""A handler's tasks, the edges between them, and the checks that they can all run."""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from datetime import tzinfo
from difflib import get_close_matches
from graphlib import CycleError, TopologicalSorter

from cronroute.core.context import Middleware
from cronroute.core.node import Bucket, Node
from cronroute.core.signature import name_of
from cronroute.core.stack import Stack
from cronroute.core.task import Dependency, Function, Task
from cronroute.core.triggers import check_name
from cronroute.errors import ValidationError
from cronroute.schedule import bind_schedule


class Graph:
    """Any thread may change it. Until `validate`, tasks come in any order, and unchecked."""

    def __init__(self, middleware: Sequence[Middleware], zone: tzinfo, is_limited: bool) -> None:
        self.nodes: dict[str, Node] = {}
        self.tasks: dict[str, Task] = {}
        self.buckets: dict[str, Bucket] = {}
        """By their text and zone: schedules that are equal today may have differed in the past."""
        self.listening: dict[str, dict[str, Node]] = {}  # by the event's source
        self.locked: dict[str, Node] = {}  # those that have a lock
        self.validated = False
        self.lock = threading.RLock()
        self.watchers: list[Callable[[str], None]] = []  # each is told the name of what changed
        self._middleware = middleware
        self._shared_stack = Stack(middleware, ())
        self.zone = zone
        self.is_limited = is_limited
        self.check_timing: Callable[[Node], None] = lambda node: None
        self._names: dict[object, dict[str, None]] = {}  # by function
        self._duplicates: set[str] = set()

    def add(self, name: str, task: Task) -> None:
        with self.lock:
            node = self._new_node(check_name(name, "A task's name"), task)
            if name in self.nodes:
                if self.validated:
                    raise _duplicate(name)
                self._duplicates.add(name)
                return
            if self.validated:
                node.after = self._resolve(node)
                if name in node.after:
                    raise _cycle([name, name])
                self._derive(node, self.nodes)
            self._insert(node)

    def replace(self, name: str, task: Task) -> None:
        """Its dependents get new nodes too: a refusal changes nothing, and runs keep the old."""
        with self.lock:
            _, *later = self.downstream(self.named(name))
            fresh = {name: self._new_node(name, task)}
            if self.validated:
                fresh[name].after = self._resolve(fresh[name])
                for old in later:
                    fresh[old.name] = self._new_node(old.name, old.task)
                    fresh[old.name].after = old.after
                order = in_order({each: node.after for each, node in fresh.items()})
                fresh = {each: fresh[each] for each in order if each in fresh}
                nodes = self.nodes | fresh
                for node in fresh.values():
                    self._derive(node, nodes)
            for each in reversed(fresh):
                self._unindex(self.nodes[each])
            for node in fresh.values():
                self._insert(node)

    def remove(self, name: str) -> None:
        with self.lock:
            if later := next(iter(self.named(name).dependents), None):
                raise ValidationError(f"{name!r} can't be removed while {later!r} runs after it.")
            self._unindex(self.nodes.pop(name))
            del self.tasks[name]
            self._duplicates.discard(name)
            self._tell_watchers(name)

    def named(self, name: str, context: str = "") -> Node:
        if isinstance(name, str) and name in self.nodes:
            return self.nodes[name]
        close = get_close_matches(str(name)[:100], list(self.nodes)[:1000], n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise ValidationError(f"{context}There is no task named {name!r:.60}.{hint}")

    def name_for(self, task: Dependency) -> str:
        """The name of a task that is given by its name, known here or not, or by its function."""
        return self._only_name_of(task) if callable(task) else check_name(task, "A task's name")

    def _only_name_of(self, fn: Function, subject: str = "") -> str:
        if len(names := self.names_of(fn)) != 1:
            problem = f"is the function of {names}: give a name" if names else "isn't a task here"
            raise ValidationError(f"{subject or name_of(fn)} {problem}.")
        return names[0]

    def joined_to(self, start: Node) -> list[Node]:
        """The task, and then all that `after` joins it to, and that are scheduled if it is."""

        def neighbours(node: Node) -> Iterator[Node]:
            others = (*map(self.named, node.after), *node.dependents.values())
            return (other for other in others if bool(other.schedules) == bool(start.schedules))

        return reachable(start, neighbours)

    def names_of(self, fn: object) -> list[str]:
        return list(self._names.get(_identity(fn), ()))

    def downstream(self, start: Node) -> list[Node]:
        """The task, and then all that run after it, directly or not."""
        return reachable(start, lambda node: node.dependents.values())

    def upstream(self, start: Node, is_wanted: Callable[[Node], bool]) -> list[Node]:
        """The task, and then all the wanted ones that it runs after, directly or not."""
        return reachable(start, lambda node: filter(is_wanted, map(self.named, node.after)))

    def validate(self) -> None:
        with self.lock:
            if self.validated:
                return
            if self._duplicates:
                raise _duplicate(min(self._duplicates))
            edges = {}
            for node in self.nodes.values():
                if node.task.after:
                    edges[node.name] = node.after = self._resolve(node)
                else:
                    self._derive(node, self.nodes)
            for name in filter(edges.__contains__, in_order(edges)):
                self._derive(self.nodes[name], self.nodes)
            for name in edges:
                self._link(self.nodes[name])
            self.validated = True

    def _new_node(self, name: str, task: Task) -> Node:
        if not isinstance(task, Task):
            raise ValidationError(f"{name!r:.60} must be a Task(fn, schedule), not {task!r:.60}.")
        stack = Stack(self._middleware, task.middleware) if task.middleware else self._shared_stack
        return Node(name, _bound(task, name, self.zone), stack, self.zone, self.is_limited)

    def _tell_watchers(self, name: str) -> None:
        for watcher in self.watchers:
            watcher(name)

    def _insert(self, node: Node) -> None:
        name, task = node.name, node.task
        self.nodes[name], self.tasks[name] = node, task
        self._names.setdefault(_identity(task.fn), {})[name] = None
        for listener in task.listeners:
            self.listening.setdefault(listener.source, {})[name] = node
        if node.stack.locks:
            self.locked[name] = node
        if task.schedule:
            key = str(task.schedule)
            node.bucket = self.buckets.setdefault(key, Bucket(key, task.schedule))
            node.bucket.nodes[name] = node
        if self.validated:
            self._link(node)
        self._tell_watchers(name)

    def _link(self, node: Node) -> None:
        for name in node.after:
            self.nodes[name].dependents[node.name] = node

    def _unindex(self, node: Node) -> None:
        _discard(self._names, _identity(node.task.fn), node.name)
        for listener in node.task.listeners:
            _discard(self.listening, listener.source, node.name)
        self.locked.pop(node.name, None)
        if bucket := node.bucket:
            del bucket.nodes[node.name]
            if not bucket.nodes:
                del self.buckets[bucket.key]
        if self.validated:
            for dependency in node.after:
                del self.nodes[dependency].dependents[node.name]

    def _resolve(self, node: Node) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self._name_for(node, d) for d in node.task.after))

    def _name_for(self, node: Node, dependency: Dependency) -> str:
        if isinstance(dependency, str):
            if dependency != node.name and dependency not in self.nodes:
                self.named(dependency, f"{node.name!r} runs after an unknown task. ")
            return dependency
        subject = f"{node.name!r} runs after {name_of(dependency)}, which"
        return self._only_name_of(dependency, subject)

    def _derive(self, node: Node, nodes: Mapping[str, Node]) -> None:
        node.derive([nodes[name] for name in node.after])
        self.check_timing(node)


def _bound(task: Task, name: str, zone: tzinfo) -> Task:
    """The task, with its schedule seeded with its name, and by default in this zone."""
    if task.schedule is None or (task.schedule.timezone and not task.needs_binding):
        return task
    bound, given = copy(task), (task.needs_binding and task.as_given) or task.schedule
    bound.schedule = bind_schedule(given, timezone=task.timezone, default_zone=zone, seed=name)
    return bound


def in_order(edges: Mapping[str, Sequence[str]]) -> Iterator[str]:
    """Each name after those it depends on, ties by name."""
    sorter = TopologicalSorter(edges)
    try:
        sorter.prepare()
    except CycleError as error:
        raise _cycle(error.args[1]) from None
    while ready := sorter.get_ready():
        yield from sorted(ready)
        sorter.done(*ready)


def reachable(start: Node, neighbours: Callable[[Node], Iterable[Node]]) -> list[Node]:
    found, seen = [start], {start.name}
    for node in found:
        for other in neighbours(node):
            if other.name not in seen:
                seen.add(other.name)
                found.append(other)
    return found


def _identity(fn: object) -> object:
    # Bound methods are equal without being the same object. Callable dataclasses may have no hash.
    return fn if hasattr(fn, "__self__") else id(fn)


def _discard(index: dict, key: object, name: str) -> None:  # type: ignore[type-arg]
    if key in index:
        index[key].pop(name, None)
        if not index[key]:
            del index[key]


def _duplicate(name: str) -> ValidationError:
    return ValidationError(f"Duplicate task name {name!r}: give one of them another `name=`.")


def _cycle(path: Iterable[str]) -> ValidationError:
    return ValidationError(f"`after` makes a cycle: {' -> '.join(path)}. Remove one of its edges.")
