"""What the stores on a server share: a namespace, and threads in which to wait for replies."""

import asyncio
import time
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import quote

from cronroute.errors import ValidationError
from cronroute.runtime.threads import Threads
from cronroute.stores.protocol import CALL_LIMIT

T = TypeVar("T")

_SILENCE = 0.25  # seconds. A caller that gives up sooner says nothing about the connection.


def escape_namespace(namespace: object, server: str) -> str:
    """Check a namespace, and return it percent-encoded, which is how servers hold it."""
    if not isinstance(namespace, str) or not namespace:
        raise ValidationError(
            "namespace must be your app's name, such as 'shop'. It keeps apps that share a"
            f" {server} from suppressing each other's tasks."
        )
    return quote(namespace, safe="", errors="surrogatepass")


def call_limit_for(seconds_to_connect: float) -> float:
    """The `call_limit` of a store that may need this long to connect before it can ask."""
    return max(CALL_LIMIT, seconds_to_connect + 2)


class Requests:
    """Makes blocking requests in threads, for any event loop.

    It calls `on_silence` when a caller gives up waiting. A short lease does that before the
    connection's own time limit, and its next renewal mustn't meet another silent connection.
    """

    def __init__(self, connections: int, on_silence: Callable[[], object]) -> None:
        self._threads = Threads(connections)
        self._on_silence = on_silence

    async def make(self, exchange: Callable[..., T], *args: Any) -> T:
        started = time.monotonic()
        try:
            return await self._threads.run(exchange, *args)
        except asyncio.CancelledError:
            if time.monotonic() - started > _SILENCE:
                self._on_silence()
            raise
