"""The parts that every verifier is made of."""

import hmac
import re
from base64 import b64encode
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from starlette.responses import Response

from cronroute.hosts.web.access import equal_in_constant_time
from cronroute.hosts.web.messages import Delivery, reply
from cronroute.hosts.web.secrets import check_secret
from cronroute.runtime.clock import clock

Check = Callable[[Delivery], bool | Awaitable[bool]]

ENCODINGS: dict[str, Callable[[bytes], str]] = {
    "hex": bytes.hex,
    "base64": lambda raw: b64encode(raw).decode(),
}


class EventParts(NamedTuple):
    """What a verifier reads from a genuine delivery."""

    payload: Any
    name: str = ""
    id: str = ""
    fingerprint: str = ""
    """Stands for the signed content, if `id` isn't signed and no other event has that content."""


@dataclass(frozen=True)
class Verifier:
    """Everything that is particular to one sender. The functions in `verifiers` make these."""

    check: Check
    """Whether a delivery is genuine."""
    read: Callable[[Delivery], EventParts | Response]
    """The event in a genuine delivery, or the answer to one that is only a handshake."""
    secrets: tuple[bytes, ...] = field(default=(), repr=False)
    """What to hide in replies and logs."""
    acknowledge: Callable[[], Response] = lambda: reply({"ok": True})
    """Makes the reply that tells the sender that all is well."""
    is_probe: Callable[[Delivery], bool] = lambda delivery: False
    """Whether a delivery only tests the connection. It needs no signature, and runs nothing."""


class Signer:
    """Computes one sender's HMAC signatures."""

    def __init__(
        self, secret: str | bytes, sender: str, algorithm: str = "sha256", encoding: str = "hex"
    ) -> None:
        key = check_secret(secret, f"The secret of verifiers.{sender}()")
        self.keys = tuple({key, key.strip()})  # a secret read from a file ends in a newline
        self._algorithm, self._encode = algorithm, ENCODINGS[encoding]

    def accepts(self, message: bytes, offered: Iterable[str], prefix: str = "") -> bool:
        """Whether one of the offered signatures is `prefix` and then this message's HMAC."""
        valid = [
            prefix + self._encode(hmac.digest(key, message, self._algorithm)) for key in self.keys
        ]
        return any(equal_in_constant_time(each, expected) for each in offered for expected in valid)


def seconds_since(timestamp: str, units_per_second: int = 1) -> float:
    """Return the age of a Unix time. Text that isn't one counts as infinitely old."""
    if not re.fullmatch(r"[0-9]{1,15}", timestamp):
        return float("inf")
    return clock().time() - int(timestamp) / units_per_second
