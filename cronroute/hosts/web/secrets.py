"""Checks secrets at start-up, and keeps them out of replies and logs."""

import json
import logging
import re
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from urllib.parse import quote, quote_plus

from cronroute import RecordedError, Run, ValidationError
from cronroute.runtime.failures import HIDDEN, LONGEST_REASON, redactors

SHORTEST_TOKEN = 16
SHORT_SECRET = 8  # a shorter one is hidden only as a whole word, or ordinary text would be too


def check_secret(secret: object, what: str) -> bytes:
    """Return the secret as bytes. Raises ValidationError, naming `what`, if it is empty."""
    if isinstance(secret, str):
        secret = secret.encode(errors="surrogateescape")
    if not isinstance(secret, bytes) or not secret.strip():
        found = "empty" if isinstance(secret, bytes | None) else f"a {type(secret).__name__}"
        raise ValidationError(
            f"{what} must be text, but it is {found}. Is its environment variable set?"
        )
    return secret


def check_token(token: object) -> bytes:
    """Return the app's token as bytes. Raises ValidationError if it is short enough to guess."""
    secret = check_secret(token, "create_app's token")
    if len(secret.strip().decode(errors="surrogateescape")) < SHORTEST_TOKEN:
        raise ValidationError(
            f"create_app's token must have at least {SHORTEST_TOKEN} characters, or it could be"
            ' guessed. Make one with: python -c "import secrets; print(secrets.token_urlsafe())"'
        )
    return secret


class Redactor:
    """Hides these secrets in any text it is given, and while it lives in reasons and logs too."""

    def __init__(self, secrets: Iterable[bytes]) -> None:
        forms = {form for secret in secrets for form in _spellings(secret.strip())}
        self._forms = sorted(forms, key=len, reverse=True)
        self._pattern = re.compile(
            "|".join(
                re.escape(form) if len(form) >= SHORT_SECRET else rf"(?<!\w){re.escape(form)}(?!\w)"
                for form in self._forms
            )
        )
        redactors.add(self)
        for name in ("cronroute", "cronroute.task"):
            logging.getLogger(name).addFilter(_redact_record)

    def __call__(self, text: str) -> str:
        was_cut = len(text) >= LONGEST_REASON
        text = self._pattern.sub(HIDDEN, text)
        if was_cut:  # a long reason may end in the middle of a secret
            for form in self._forms:
                for length in range(len(form) - 1, 3, -1):
                    if text.endswith(form[:length]):
                        return text[:-length] + HIDDEN
        return text


def _spellings(secret: bytes) -> set[str]:
    """The secret as it is, and in each way that an error message may quote it."""
    text = secret.decode(errors="surrogateescape")
    quoted = {repr(text)[1:-1], repr(secret)[2:-1], json.dumps(text)[1:-1]}
    return {text, quote(secret), quote_plus(secret), *quoted}


def _redact_record(record: logging.LogRecord) -> bool:
    for redact in list(redactors):
        with suppress(Exception):  # logging reports a malformed message itself
            if (message := redact(record.getMessage())) != record.getMessage():
                record.msg, record.args = message, ()
        trace = record.exc_text or ""
        if record.exc_info:
            trace = "".join(traceback.format_exception(*record.exc_info)).rstrip()
        if (clean := redact(trace)) != trace:
            record.exc_info, record.exc_text = None, clean
        if isinstance(run := vars(record).get("run"), Run):
            record.run = _redact_run(run, redact)
    return True


def _redact_run(run: Run, redact: Callable[[str], str]) -> Run:
    if run.reason and (reason := redact(run.reason)) != run.reason:
        return replace(run, reason=reason, error=RecordedError(reason))
    with suppress(Exception):  # a result's repr may run any code
        if redact(text := repr(run.result)) != text:
            return replace(run, result=HIDDEN)
    return run
