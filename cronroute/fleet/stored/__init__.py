"""Schedules that live in the store: one task in code, and any number of schedules for it.

Each is claimed like a task of its own. An index of when each is next due keeps every cost
independent of how many there are.
"""

from collections.abc import Callable


class LocalPuts:
    """Lets a put wake the servers of its own process, which needn't then wait for a poll."""

    def __init__(self) -> None:
        self.has_happened = False
        self.listeners: list[Callable[[], object]] = []

    def notify(self) -> None:
        self.has_happened = True
        for listener in list(self.listeners):
            listener()
