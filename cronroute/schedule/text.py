"""How users' text appears in messages."""


def quote(value: object, limit: int = 60) -> str:
    """The value's repr, cut short."""
    shown = repr(value[: limit + 1] if isinstance(value, str) else value)
    return shown if len(shown) <= limit + 2 else shown[:limit] + "..."
