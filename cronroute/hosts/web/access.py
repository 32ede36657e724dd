"""Decides who may use the app: a request with the token, or a browser that signed in with it."""

import asyncio
import hmac
import logging
from contextlib import suppress
from typing import NamedTuple

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from cronroute import StoreUnavailable
from cronroute.runtime.clock import clock
from cronroute.runtime.text import new_id
from cronroute.view import HandlerView

SESSION_SECONDS = 12 * 3600
CONFIRMED_SECONDS = 60  # how long a check that a session is live counts, once the store is down
RETRY_SECONDS = 5  # between tries to save a sign-out
CHALLENGE = {"WWW-Authenticate": "Bearer"}

log = logging.getLogger("cronroute")


class Session(NamedTuple):
    """A browser's sign-in, as read from its cookie."""

    key: str  # where the store notes that it has ended
    expires_at: int
    csrf_token: str  # the page sends it back with each request that changes anything


class Access:
    """Checks tokens and sessions.

    A session's cookie is "expiry.origin.random.signature", signed with the token, so any replica
    can check it. The store lists only the ended sessions, so signing in works while it is down.
    """

    def __init__(self, token: bytes, view: HandlerView, env: object) -> None:
        self._token = token.strip()
        self._view, self._env = view, env
        self._confirmed: dict[str, float] = {}  # when each session was last known to be live
        self._ended: set[Session] = set()  # those that were signed out in this process
        self._retries: set[asyncio.Task[None]] = set()
        self._token_signature = self._sign("token", self._token.decode("latin-1"))
        self._cookie = f"cronroute-{self._sign('cookie', '')[:8]}"  # apps may share a host

    def is_token(self, offered: bytes) -> bool:
        """Whether this is the token. The time it takes reveals nothing, not even the length."""
        signature = self._sign("token", offered.strip().decode("latin-1"))
        return equal_in_constant_time(signature, self._token_signature)

    def has_token(self, request: Request) -> bool:
        """Whether the request has the token, as a bearer token or in X-Cronroute-Token."""
        # Google Cloud Scheduler and some proxies put a token of their own in Authorization.
        offers = [request.headers.get("x-cronroute-token", "")]
        for header in request.headers.get("authorization", ""), offers[0]:
            scheme, _, offered = header.partition(" ")
            if scheme.lower() == "bearer":
                offers.append(offered)
        # Clients disagree on how to encode a header that isn't ASCII.
        return any(
            self.is_token(offered.encode(encoding))
            for offered in offers
            if offered
            for encoding in ("latin-1", "utf-8")
        )

    def read_cookie(self, request: Request) -> Session | None:
        """Return the session of a genuine, unexpired cookie, even if it has been signed out."""
        text, _, signature = request.cookies.get(self._cookie, "").rpartition(".")
        if not equal_in_constant_time(signature, self._sign("session", text)):
            return None
        expiry, origin, *_ = text.split(".")
        # Compare with the origin at sign-in, not with Host, which a proxy may have changed.
        is_foreign = "origin" in request.headers and origin != self._origin(request)
        if is_foreign or int(expiry) <= clock().time():
            return None
        return self._session(text)

    def _session(self, text: str) -> Session:
        key = f"web-sessions/{self._sign('id', text)[:32]}"
        return Session(key, int(text.partition(".")[0]), self._sign("csrf", text))

    async def is_signed_in(self, session: Session | None) -> bool:
        """Whether the session is live. Raises StoreUnavailable if that can't be checked."""
        if not session or session in self._ended or await self._view.recall(session.key, self._env):
            return False
        self._confirm(session)
        return True

    def was_signed_in(self, session: Session | None, at: float) -> bool:
        """Whether this process knows that the session was live at about that time, or later."""
        confirmed_at = self._confirmed.get(session.key, 0) if session else 0
        return confirmed_at >= at - CONFIRMED_SECONDS

    def _confirm(self, session: Session) -> None:
        now = clock().time()
        if session.key not in self._confirmed:
            oldest = now - SESSION_SECONDS
            self._confirmed = {each: at for each, at in self._confirmed.items() if at > oldest}
        self._confirmed[session.key] = now

    async def require_token(self, request: Request) -> None:
        if not self.has_token(request):
            raise HTTPException(
                401,
                'Send the header "Authorization: Bearer <token>", or "X-Cronroute-Token: <token>".',
                CHALLENGE,
            )

    async def require_token_or_session(self, request: Request) -> None:
        """Raise a 401 or a 403 unless the request has the token or comes from a signed-in page.

        Raises:
            StoreUnavailable: It has only a cookie, which may have been signed out.
        """
        if self.has_token(request):
            return
        session = self.read_cookie(request)
        if session is None or not await self.is_signed_in(session):
            await self.require_token(request)
        elif request.method not in ("GET", "HEAD"):
            offered = request.headers.get("x-csrf-token", "")
            if not equal_in_constant_time(offered, session.csrf_token):
                raise HTTPException(403, "This didn't come from the status page. Reload the page.")

    async def require_token_or_cookie(self, request: Request) -> None:
        """The check for a route that reveals and changes nothing: it doesn't need the store."""
        if self.read_cookie(request) is None:
            await self.require_token(request)

    async def sign_in(self, request: Request, response: Response) -> None:
        """Start a session, by setting its cookie on the response."""
        if replaced := self.read_cookie(request):  # or no sign-out could ever end its copies
            await self._end(replaced)
        text = f"{int(clock().time()) + SESSION_SECONDS}.{self._origin(request)}.{new_id()}"
        value = f"{text}.{self._sign('session', text)}"
        self._set_cookie(request, response, value, SESSION_SECONDS)
        self._confirm(self._session(text))

    async def sign_out(self, session: Session, request: Request, response: Response) -> None:
        """End a session, in this browser and for every copy of its cookie."""
        await self._end(session)
        self._set_cookie(request, response, "", 0)

    async def _end(self, session: Session) -> None:
        """If the store is down, it is told as soon as it is back."""
        now = clock().time()
        self._ended = {each for each in self._ended if each.expires_at > now} | {session}
        if not await self._save_end(session):
            log.warning("a sign-out will reach other replicas when the store is available again")
            retry = asyncio.create_task(self._keep_trying(session))
            self._retries.add(retry)  # the loop's own reference is weak
            retry.add_done_callback(self._retries.discard)

    async def _save_end(self, session: Session) -> bool:
        # A minute longer than the cookie, for a replica whose clock is behind.
        ttl = max(0, session.expires_at - clock().time()) + 60
        with suppress(StoreUnavailable):
            await self._view.remember(session.key, "ended", ttl, self._env)
            return True
        return False

    async def _keep_trying(self, session: Session) -> None:
        while clock().time() < session.expires_at:
            await asyncio.sleep(RETRY_SECONDS)
            if await self._save_end(session):
                return

    def _sign(self, purpose: str, text: str) -> str:
        return hmac.digest(self._token, f"{purpose}:{text}".encode(), "sha256").hex()

    def _origin(self, request: Request) -> str:
        return self._sign("origin", request.headers.get("origin", ""))[:16]

    def _set_cookie(self, request: Request, response: Response, value: str, age: int) -> None:
        origin = request.headers.get("origin", "")
        secure = request.scope["scheme"] == "https" or origin.startswith("https:")
        # With no path, the browser limits the cookie to the app's prefix as the browser sees it.
        response.set_cookie(self._cookie, value, age, path=None, secure=secure, httponly=True)


def equal_in_constant_time(offered: str, expected: str) -> bool:
    """Like hmac.compare_digest, but for any text: that refuses text that isn't ASCII."""
    return hmac.compare_digest(offered.encode(errors="replace"), expected.encode())
