"""Finds the tasks that listen to an event, and asks their filters."""

from fnmatch import fnmatchcase

from cronroute.core.occurrence import Outcome
from cronroute.core.plan import Group, groups_of, with_followers
from cronroute.core.report import Status
from cronroute.core.router import Router
from cronroute.core.task import Listener
from cronroute.core.triggers import Event


def route_event(router: Router, event: Event) -> tuple[list[Group], dict[str, Outcome]]:
    """The groups that the event runs, and the outcomes of the tasks whose filters refuse it."""
    with router.lock:
        router.prepare()
        nodes = router.graph.listening.get(event.source, {})
        heard = {
            name: matching
            for name, node in nodes.items()
            if (matching := [each for each in node.task.listeners if _hears(each, event)])
        }
        groups = groups_of(with_followers(nodes[name] for name in heard))
    refusals = {name: _refusal(listeners, event) for name, listeners in heard.items()}
    return groups, {name: outcome for name, outcome in refusals.items() if outcome}


def _hears(listener: Listener, event: Event) -> bool:
    pattern = listener.name.replace("[", "[[]").replace("?", "[?]")  # only * is special
    return listener.source == event.source and fnmatchcase(event.name, pattern)


def _refusal(listeners: list[Listener], event: Event) -> Outcome | None:
    try:
        if any(listener.when is None or listener.when(event) for listener in listeners):
            return None
    except Exception as error:
        return Outcome.failure(error, "its filter raised ")
    return Outcome(Status.SKIPPED, "filtered out")
