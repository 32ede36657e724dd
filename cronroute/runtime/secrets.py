"""Hides the passwords and tokens that libraries put into their error messages."""

import re
from collections.abc import Callable
from weakref import WeakSet

HIDDEN = "[hidden]"

_QUOTE = r"""\\?['"]"""
_SECRET_WORD = (
    r"(?:token|secret|passw(?:or)?d|passphrase|pwd|credential|signature"
    r"|(?<![a-z])(?:sig|auth|pass)|(?:api|access|secret|private|[_-])key|(?-i:(?<=[a-z])Key))"
    r"s?(?:[_-][a-z0-9]{1,20}){0,2}"
)
_VALUE = r"""b?'[^'\n]*'?|b?"[^"\n]*"?|(?!\[hidden\])[^\s&'"]*[^\s&'",;)}\]]"""

# Each pattern's first group is kept, and the rest of its match is hidden.
_PATTERNS = (
    # A URL's password. It may hold an unescaped "/" or "@", but ":8080/" is a port.
    r"(://[^\s:/@]{0,200}:)(?!\d{1,5}[/?#])\S{1,2000}(?=@)",
    # A token in place of a URL's user name.
    r"(://)[\w.~%-]{20,2000}(?=@)",
    rf"((?:authorization|cookie)(?:{_QUOTE}\s?[:=,]|\s?[:=])\s*(?:b?{_QUOTE})?)[^'\"\r\n]+",
    r"(\bbearer\s+)(?=[a-z]{0,200}[0-9._-])[\w.~+/=-]{8,}",
    rf"({_SECRET_WORD}(?:{_QUOTE})?\s?[:=]\s?)(?:{_VALUE})",
    # "key" alone is an everyday word, so only as a parameter or a quoted name.
    rf"((?<![a-z])key(?:=|{_QUOTE}:\s?))(?:{_VALUE})",
)

redactors: WeakSet[Callable[[str], str]] = WeakSet()
"""Each hides secrets that it knows by value, such as a token, for as long as it lives."""


def hide_secrets(text: str) -> str:
    """The text, without URL passwords, Authorization values and parameters named like secrets."""
    for redact in list(redactors):
        text = redact(text)
    for pattern in _PATTERNS:
        text = re.sub(pattern, rf"\1{HIDDEN}", text, flags=re.IGNORECASE)
    return text
