"""Gives a sync task that uses Django's ORM the life cycle that a request has."""

import sys
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def call_with_connections(work: Callable[[], T]) -> T:
    """Call `work`, then give back the database connections that its thread opened.

    A thread is reused and may then idle, so a connection left open would go stale or starve a pool.
    """
    try:
        return work()
    finally:
        db = sys.modules.get("django.db")
        if db is not None and sys.modules["django.conf"].settings.configured:
            db.connections.close_all()
