"""Refuses a request that repeats an earlier one's `Idempotency-Key`.

A browser or a proxy may send a POST again when its connection breaks, and so may a person who got
no answer. The key lets the first one run, and no other.
"""

from starlette.exceptions import HTTPException
from starlette.requests import Request

from cronroute.hosts.web.rows import Rows
from cronroute.runtime.text import digest, new_id

REMEMBERED_SECONDS = 24 * 3600
MOST_IN_MEMORY = 10_000


class RequestKeys:
    """The keys that were used: all of them in the store, and this process's latest in memory."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self._used: dict[str, None] = {}

    async def use(self, request: Request, action: str, task: str) -> None:
        """Raise a 409 if the request has a key that was used before for this action and task.

        Raises:
            StoreUnavailable: The store failed, or didn't answer in time.
        """
        if not (offered := request.headers.get("idempotency-key")):
            return
        key, mine = f"web-requests/{digest(action, task, offered)}", new_id()
        if await self._rows.setdefault(key, mine, REMEMBERED_SECONDS) != mine or key in self._used:
            raise HTTPException(
                409, "This request had already arrived, so it wasn't run again. See the history."
            )
        self._used[key] = None
        if len(self._used) > MOST_IN_MEMORY:
            del self._used[next(iter(self._used))]
