"""Calls a function in a new process, which can be killed with all its children."""

import asyncio
import importlib.util
import inspect
import os
import pickle
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from io import BytesIO
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple, NoReturn

from cronroute.errors import IsolationError, ValidationError
from cronroute.runtime import django, gevent, modules
from cronroute.runtime.clock import clock
from cronroute.runtime.failures import explain
from cronroute.runtime.threads import HAS_THREADS, Threads, background_loop

Entry = Callable[[dict[str, Any], list[str]], Any]
"""Runs in the child. It gets the named parts, and a list of notes that go back to the parent."""

_CHILD_MAIN = "__isolated__"  # what the parent's __main__ is called in the child
_BOOT = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import child_main; child_main()"

_threads = Threads()


class Answer(NamedTuple):
    """How the call ended. `can_repeat` is false if trying again would be useless or harmful."""

    result: Any
    error: BaseException | None
    notes: list[str]
    can_repeat: bool


def check_isolable(fn: object) -> None:
    """Raise ValidationError if `fn` could never run in a child process."""
    if os.name != "posix" or not HAS_THREADS:
        raise ValidationError("isolate=True needs process groups, which this platform lacks.")
    if inspect.isfunction(fn) and "<" in fn.__qualname__:
        raise ValidationError(
            f"isolate=True can't send {fn.__qualname__} to a child process, which imports the"
            " function by name. Define it with `def` at the top level of a module."
        )


async def call_in_child(name: str, entry: Entry, parts: dict[str, Any]) -> Answer:
    """Run `entry` on copies of `parts`. Cancelling this kills the child's process group."""
    if gevent.is_patched() and asyncio.get_running_loop() is background_loop():
        raise IsolationError(
            f"`handler.sync` can't start the process of {name!r} under gevent. To run a task that"
            " has isolate=True, put a one-off schedule for it, which a serving process then runs."
        )
    request = _request(entry, parts)
    # The child is killed when this pipe closes: that is also when this process dies.
    lifeline_out, lifeline_in = os.pipe()
    with open(lifeline_in, "wb"), open(lifeline_out, "rb"), _nameless_file() as answer:
        process = subprocess.Popen(
            [_python(), "-c", _BOOT, str(lifeline_out), str(answer.fileno()), *sys.path],
            stdin=subprocess.PIPE,
            pass_fds=(lifeline_out, answer.fileno()),
            start_new_session=True,
        )
        exchange = clock().join(_threads.submit(process.communicate, request))
        try:
            await asyncio.shield(exchange)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            await asyncio.wait([exchange])
            await clock().join(_threads.submit(_reap, process.pid))
        answer.seek(0)
        return _read_answer(name, answer, process.returncode)


def _nameless_file() -> IO[bytes]:
    """For the answer. A pipe might never close, as the child's own children would inherit it."""
    with suppress(AttributeError, OSError):  # Linux has these, and they need no writable folder
        return open(os.memfd_create("cronroute"), "w+b")
    return TemporaryFile()


def _python() -> str:
    """uWSGI embeds Python, and gives its own program as `sys.executable`."""
    if "uwsgi" not in sys.modules or "python" in os.path.basename(sys.executable):
        return sys.executable
    python = f"{sys.exec_prefix}/bin/python{sys.version_info.major}.{sys.version_info.minor}"
    if not os.access(python, os.X_OK):
        raise IsolationError(
            "isolate=True can't find Python under uWSGI. Give its path with --py-sys-executable."
        )
    return python


def _request(entry: Entry, parts: dict[str, Any]) -> bytes:
    pickled = {}
    for name, value in parts.items():
        try:
            pickled[name] = pickle.dumps(value)
        except Exception as error:
            raise IsolationError(
                f"isolate=True can't send {name} to the child process: {explain(error)}."
                " Pass what pickle can copy, and open connections inside the task."
            ) from None
    # Modules that were loaded from a file may not be found by name.
    functions = (getattr(part, "func", part) for part in parts.values() if callable(part))
    names = ("__main__", *(getattr(function, "__module__", "") for function in functions))
    files = {name: getattr(sys.modules.get(name), "__file__", None) for name in names}
    package = getattr(sys.modules["__main__"], "__package__", "")
    return pickle.dumps((entry, files, package, django.settings_module(), pickled))


def _reap(group: int) -> None:
    """The group's orphans are ours where this process is PID 1, as in a container."""
    with suppress(ChildProcessError):
        while True:
            os.waitpid(-group, 0)


def _read_answer(name: str, answer: IO[bytes], exit_code: int) -> Answer:
    try:
        payload, trace, notes, was_loaded = pickle.load(answer)
    except (EOFError, pickle.UnpicklingError):
        how = f"was killed by signal {-exit_code}" if exit_code < 0 else f"exited with {exit_code}"
        problem = f"The child process of {name!r} {how} before the task ended."
        raise IsolationError(problem) from None
    try:
        if isinstance(payload, Exception):  # the child couldn't pickle it
            raise payload
        value = _Unpickler(payload, {}, "").load()
    except Exception as error:
        what = trace.splitlines()[-1] if trace else "its result"
        failure = IsolationError(f"{name!r} couldn't send back {what} ({error}).")
        return Answer(None, failure, notes, can_repeat=bool(trace))  # else the work is done
    if not trace:
        return Answer(value, None, notes, can_repeat=True)
    value.add_note(f"In the child process:\n{trace}")
    return Answer(None, value, notes, can_repeat=was_loaded)


class _Unpickler(pickle.Unpickler):
    """Finds the parent's modules in the child, and the child's main module in the parent."""

    def __init__(self, data: bytes, files: dict[str, str | None], package: str | None) -> None:
        super().__init__(BytesIO(data))
        self._files = files
        self._package = package

    def find_class(self, module: str, name: str) -> Any:
        if file := self._files.get(module):
            module = _load(module, file, self._package)
        elif module == _CHILD_MAIN and module not in sys.modules:
            module = "__main__"
        return super().find_class(module, name)


def _load(name: str, file: str, package: str | None) -> str:
    is_main = name == "__main__"
    name = _CHILD_MAIN if is_main else name
    with suppress(ImportError, ValueError):
        if name in sys.modules or (
            (found := importlib.util.find_spec(name)) and found.origin == file
        ):
            return name
    spec = importlib.util.spec_from_file_location(name, file)
    if spec is None or spec.loader is None:
        raise ImportError(f"{file} is not a Python module")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    if is_main and package:
        module.__package__, module.__spec__ = package, None
    spec.loader.exec_module(module)
    return name


def child_main() -> NoReturn:
    """The child process's whole life."""
    lifeline, answer = map(int, sys.argv[1:3])
    del sys.argv[1:]
    os.set_inheritable(answer, False)
    if not os.fork():  # a process, since a task stuck in C code would starve a thread
        os.close(answer)
        os.close(0)
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)
    os.close(lifeline)
    notes: list[str] = []
    trace, was_loaded = "", False
    try:
        entry, parts = _load_request()
        was_loaded = True
        value = entry(parts, notes)
    except BaseException as error:
        value, trace = error, traceback.format_exc()
    try:
        payload: bytes | Exception = pickle.dumps(value)
    except Exception as error:
        payload = pickle.PicklingError(explain(error))
    sys.stdout.flush()
    sys.stderr.flush()
    with open(answer, "wb") as file:
        pickle.dump((payload, trace, notes, was_loaded), file)
    os._exit(0)


def _load_request() -> tuple[Entry, dict[str, Any]]:
    entry, files, package, django_settings, pickled = pickle.load(sys.stdin.buffer)
    modules.importing_for_child = True
    try:
        django.set_up(django_settings)
        parts = {name: _Unpickler(data, files, package).load() for name, data in pickled.items()}
    except Exception as error:
        raise IsolationError(
            f"The child process couldn't load the task: {explain(error)}"
        ) from error
    modules.importing_for_child = False
    return entry, parts
