"""`isolate=True`: runs a task in a new process, which can be killed with all its children."""

import asyncio
import importlib.util
import inspect
import os
import pickle
import signal
import subprocess
import sys
import traceback
from contextlib import suppress
from typing import Any, BinaryIO, NoReturn

from cronroute.core.context import Context
from cronroute.core.report import explain
from cronroute.core.task import Task, name_of
from cronroute.errors import IsolationError, ValidationError
from cronroute.runtime.clock import HAS_THREADS, clock
from cronroute.runtime.threads import Threads

_SENT = ("task", "scheduled_at", "trigger", "trace_id", "env", "attempt", "lease", "results")
_CHILD_MAIN = "__isolated__"  # what the parent's __main__ is called in the child
_BOOT = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import child; child()"


def check_isolable(fn: object) -> None:
    if os.name != "posix" or not HAS_THREADS:
        raise ValidationError("isolate=True needs process groups, which this platform lacks.")
    if inspect.isfunction(fn) and "<" in fn.__qualname__:
        raise ValidationError(
            f"isolate=True can't send {fn.__qualname__} to a child process, which imports the"
            " function by name. Define it with `def` at the top level of a module."
        )


async def run_isolated(task: Task, ctx: Context[Any], threads: Threads) -> Any:
    request = _request(task, ctx)
    # The child is killed when the first pipe closes: that is also when this process dies.
    lifeline_out, lifeline_in = os.pipe()
    answer_out, answer_in = os.pipe()
    with open(lifeline_in, "wb"), open(answer_out, "rb") as answers:
        with open(lifeline_out, "rb"), open(answer_in, "wb"):
            process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, str(lifeline_out), str(answer_in), *sys.path],
                stdin=subprocess.PIPE,
                pass_fds=(lifeline_out, answer_in),
                start_new_session=True,
            )
        exchange = clock().join(threads.submit(_exchange, process, request, answers))
        try:
            await asyncio.shield(exchange)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            await asyncio.wait([exchange])
            await clock().join(threads.submit(_reap, process.pid))
    return _outcome(exchange.result(), process.returncode, ctx)


def _request(task: Task, ctx: Context[Any]) -> bytes:
    parts = {name: getattr(ctx, name) for name in _SENT} if task.ctx_parameter else {}
    pickled = {}
    for name, value in {"fn": task.fn, **parts}.items():
        try:
            pickled[name] = pickle.dumps(value)
        except Exception as error:
            what = name_of(task.fn) if name == "fn" else f"ctx.{name}"
            raise IsolationError(
                f"isolate=True can't send {what} to the child process: {explain(error)}."
                " Pass what pickle can copy, and open connections inside the task."
            ) from None
    # Modules that were loaded from a file may not be found by name.
    modules = ("__main__", getattr(getattr(task.fn, "func", task.fn), "__module__", ""))
    files = {name: getattr(sys.modules.get(name), "__file__", None) for name in modules}
    return pickle.dumps((files, getattr(sys.modules["__main__"], "__package__", ""), pickled))


def _exchange(process: "subprocess.Popen[bytes]", request: bytes, answers: BinaryIO) -> bytes:
    assert process.stdin
    with suppress(BrokenPipeError), process.stdin:
        process.stdin.write(request)
    answer = answers.read(int.from_bytes(answers.read(8)))
    process.wait()
    return answer


def _reap(group: int) -> None:
    """The group's orphans are ours where this process is PID 1, as in a container."""
    with suppress(ChildProcessError):
        while True:
            os.waitpid(-group, 0)


def _outcome(answer: bytes, exit_code: int, ctx: Context[Any]) -> Any:
    if not answer:
        how = f"was killed by signal {-exit_code}" if exit_code < 0 else f"exited with {exit_code}"
        raise IsolationError(f"The child process of {ctx.task!r} {how} before the task ended.")
    payload, trace, ctx._retryable = pickle.loads(answer)
    try:
        value = _Unpickler(payload, {}, "").load()
    except Exception as error:
        ctx._retryable &= bool(trace)  # the work is done, and must not be done again
        what = trace.splitlines()[-1] if trace else "its result"
        raise IsolationError(f"{ctx.task!r} couldn't send back {what} ({error}).") from None
    if trace:
        value.add_note(f"In the child process:\n{trace}")
        raise value
    return value


class _Unpickler(pickle.Unpickler):
    """Finds the parent's modules in the child, and the child's main module in the parent."""

    def __init__(self, data: bytes, files: dict[str, str | None], package: str | None) -> None:
        from io import BytesIO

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


class _Detached:
    """Stands in the child for the dispatch, which stays in the parent."""

    abandoned = False

    def __getattr__(self, name: str) -> NoReturn:
        raise IsolationError("An isolated task can't emit or wait_until: do that in a dependent.")


def child() -> NoReturn:
    lifeline, answer = map(int, sys.argv[1:3])
    del sys.argv[1:]
    os.set_inheritable(answer, False)
    if not os.fork():  # a process, since a task stuck in C code would starve a thread
        os.close(answer)
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)
    os.close(lifeline)
    ctx: Context[Any] = object.__new__(Context)
    trace = ""
    try:
        value = _run_in_child(ctx)
    except BaseException as error:
        value, trace = error, traceback.format_exc()
    try:
        payload = pickle.dumps(value)
    except Exception as error:
        payload = pickle.dumps(_Unsendable(explain(error)))
    message = pickle.dumps((payload, trace, ctx._retryable))
    sys.stdout.flush()
    sys.stderr.flush()
    with open(answer, "wb") as pipe:
        pipe.write(len(message).to_bytes(8) + message)
    os._exit(0)


class _Unsendable:
    def __init__(self, why: str) -> None:
        self.why = why

    def __setstate__(self, state: dict[str, str]) -> NoReturn:
        raise pickle.PicklingError(state["why"])


def _run_in_child(ctx: Context[Any]) -> Any:
    from cronroute.core.router import Router

    files, package, pickled = pickle.load(sys.stdin.buffer)
    Router.paused = True  # importing a script must not run its ticks a second time
    try:
        parts = {name: _Unpickler(data, files, package).load() for name, data in pickled.items()}
    except Exception as error:
        ctx.no_retry()
        raise IsolationError(
            f"The child process couldn't load the task: {explain(error)}"
        ) from error
    Router.paused = False
    task = Task(parts.pop("fn"))
    vars(ctx).update(parts, _dispatch=_Detached())
    result = task.call(ctx)
    return asyncio.run(_awaited(result)) if inspect.isawaitable(result) else result


async def _awaited(result: Any) -> Any:
    return await result
