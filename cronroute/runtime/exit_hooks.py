"""Clean-up that must happen even when the process ends by `os._exit`, which skips `atexit`."""

import atexit
from collections.abc import Callable

_hooks: list[Callable[[], None]] = []


def at_exit(hook: Callable[[], None]) -> Callable[[], None]:
    """Call `hook` at a normal exit, and in `run_exit_hooks`. It must be safe to call twice."""
    _hooks.append(hook)
    return atexit.register(hook)


def run_exit_hooks() -> None:
    """Call this, from any thread, before ending the process by force."""
    for hook in _hooks:
        hook()
