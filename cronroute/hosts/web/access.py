"""Who may ask: a bearer of the token, or a browser that has signed in with it."""

import hmac

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from cronroute.runtime.clock import clock

SESSION_SECONDS = 12 * 3600
CHALLENGE = {"WWW-Authenticate": "Bearer"}


class Access:
    """A session is "expiry.origin.signature", so any replica can check it with no state."""

    def __init__(self, token: bytes) -> None:
        self._token = token.strip()
        self._proof = self._sign("token", self._token.decode("latin-1"))
        self._cookie = f"cronroute-{self._sign('cookie', '')[:8]}"  # apps may share a host

    def _sign(self, purpose: str, text: str) -> str:
        return hmac.digest(self._token, f"{purpose}:{text}".encode(), "sha256").hex()

    def is_token(self, offered: bytes) -> bool:
        # Comparing signatures keeps the token's length to itself.
        return same(self._sign("token", offered.strip().decode("latin-1")), self._proof)

    def has_token(self, request: Request) -> bool:
        scheme, _, offered = request.headers.get("authorization", "").partition(" ")
        # Clients disagree on how a header spells what isn't ASCII.
        spellings = (offered.encode("latin-1"), offered.encode())
        return scheme.lower() == "bearer" and any(map(self.is_token, spellings))

    def csrf_token(self, request: Request) -> str | None:
        """What this request's session must send to change anything. None if it has no session."""
        session, _, signature = request.cookies.get(self._cookie, "").rpartition(".")
        if not same(signature, self._sign("session", session)):
            return None
        expiry, _, origin = session.partition(".")
        # The origin is the one seen at sign-in, so no proxy's idea of the host matters.
        foreign = "origin" in request.headers and not same(origin, self._origin(request))
        return None if foreign or int(expiry) <= clock().time() else self._sign("csrf", session)

    def _origin(self, request: Request) -> str:
        return self._sign("origin", request.headers.get("origin", ""))[:16]

    def require_token(self, request: Request) -> None:
        if not self.has_token(request):
            raise HTTPException(401, 'Send the header "Authorization: Bearer <token>".', CHALLENGE)

    def require_token_or_session(self, request: Request) -> None:
        expected = self.csrf_token(request)
        if expected is None:
            self.require_token(request)
        elif request.method not in ("GET", "HEAD") and not self.has_token(request):
            self.require_csrf(request.headers.get("x-csrf-token", ""), expected)

    def require_csrf(self, offered: str, expected: str) -> None:
        if not same(offered, expected):
            raise HTTPException(403, "This didn't come from the status page. Reload the page.")

    def sign_in(self, request: Request, response: Response) -> None:
        session = f"{int(clock().time()) + SESSION_SECONDS}.{self._origin(request)}"
        value = f"{session}.{self._sign('session', session)}"
        self._set_cookie(request, response, value, SESSION_SECONDS)

    def sign_out(self, request: Request, response: Response) -> None:
        self._set_cookie(request, response, "", 0)

    def _set_cookie(self, request: Request, response: Response, value: str, age: int) -> None:
        origin = request.headers.get("origin", "")
        secure = request.scope["scheme"] == "https" or origin.startswith("https:")
        # With no path, a browser keeps the cookie to the app's prefix as the browser sees it.
        response.set_cookie(self._cookie, value, age, path=None, secure=secure, httponly=True)


def same(offered: str, expected: str) -> bool:
    """Equality in constant time, for any text."""
    return hmac.compare_digest(offered.encode(errors="replace"), expected.encode())
