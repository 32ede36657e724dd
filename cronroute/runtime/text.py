"""Small pieces of text that several layers make: compact JSON, digests and random ids."""

import json
import os
from hashlib import sha256

to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def digest(*parts: object) -> str:
    """32 hex digits that stand for these JSON values. Stores hold them, so they never change."""
    return sha256(to_json(parts).encode()).hexdigest()[:32]


def new_id() -> str:
    """32 random hex digits."""
    return os.urandom(16).hex()
