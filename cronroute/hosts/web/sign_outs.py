"""Remembers which sessions were signed out, so that a copy of their cookie stops working.

The store lists ended sessions rather than live ones, so signing in works while it is down.
"""

import asyncio
import logging
from contextlib import suppress

from cronroute import StoreUnavailable
from cronroute.hosts.web.rows import Rows
from cronroute.runtime.clock import clock

RETRY_SECONDS = 5

log = logging.getLogger("cronroute")


class SignOuts:
    """The ended sessions: all of them in the store, and this process's own in memory too."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self._expiries: dict[str, float] = {}
        self._retries: set[asyncio.Task[None]] = set()

    async def has(self, session_id: str) -> bool:
        """Whether the session was signed out. Raises StoreUnavailable if that can't be known."""
        return session_id in self._expiries or await self._rows.get(_key(session_id)) is not None

    async def add(self, session_id: str, expires_at: float) -> None:
        """End a session. If the store is down, it is told as soon as it is back."""
        now = clock().time()
        self._expiries = {each: at for each, at in self._expiries.items() if at > now}
        self._expiries[session_id] = expires_at
        if not await self._save(session_id, expires_at):
            log.warning("a sign-out will reach other replicas when the store is available again")
            retry = asyncio.create_task(self._keep_trying(session_id, expires_at))
            self._retries.add(retry)  # the loop's own reference is weak
            retry.add_done_callback(self._retries.discard)

    async def _save(self, session_id: str, expires_at: float) -> bool:
        # A minute longer than the cookie, for a replica whose clock is behind.
        ttl = max(0, expires_at - clock().time()) + 60
        with suppress(StoreUnavailable):
            await self._rows.setdefault(_key(session_id), "ended", ttl)
            return True
        return False

    async def _keep_trying(self, session_id: str, expires_at: float) -> None:
        while clock().time() < expires_at:
            await asyncio.sleep(RETRY_SECONDS)
            if await self._save(session_id, expires_at):
                return


def _key(session_id: str) -> str:
    return f"web-sessions/{session_id}"
