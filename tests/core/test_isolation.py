import asyncio
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from cronroute import CronHandler, IsolationError, Task, TaskTimeout, with_retry, with_timeout
from tests.servers import wait_until
from tests.support import HOURLY, python, real, report_of, script, tick


async def isolated(fn, *middleware, env=None):
    handler = CronHandler({"task": Task(fn, HOURLY, isolate=True, middleware=middleware)})
    return (await report_of(handler(tick(), env)))["task"]


def is_gone(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] in ("", "Z")


async def describes(ctx):
    return os.getpid(), ctx.task, ctx.env, ctx.attempt, ctx.results, len(ctx.idempotency_key)


@real
async def test_it_runs_in_another_process_with_its_ctx():
    pid, *rest = (await isolated(describes, env={"big": "x" * 1_000_000})).result
    assert pid != os.getpid()
    assert rest == ["task", {"big": "x" * 1_000_000}, 1, {}, 32]


def gives_up(ctx):
    ctx.no_retry()
    raise KeyError("from the child")


@real
async def test_its_error_comes_back_with_the_traceback():
    run = await isolated(gives_up, with_retry(delay=0))
    assert (type(run.error), run.attempts) == (KeyError, 1)
    assert 'raise KeyError("from the child")' in run.error.__notes__[0]


def returns_a_lock():
    return threading.Lock()


def raises_a_lock():
    raise ValueError(threading.Lock())


def dies():
    os.kill(os.getpid(), signal.SIGKILL)


def emits(ctx):
    ctx.emit("s", "x")


@pytest.mark.parametrize(
    ("fn", "env", "message"),
    [
        (describes, threading.Lock(), "can't send ctx.env"),
        (returns_a_lock, None, "couldn't send back its result"),
        (raises_a_lock, None, "couldn't send back ValueError"),
        (dies, None, "killed by signal 9"),
        (emits, None, "can't emit"),
    ],
)
@real
async def test_what_cannot_cross_is_a_clear_error(fn, env, message):
    run = await isolated(fn, env=env)
    assert isinstance(run.error, IsolationError)
    assert message in run.reason


def hangs(ctx):
    grandchild = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    Path(ctx.env).write_text(f"{os.getpid()} {grandchild.pid}")
    re.match(r"(a*)*b", "a" * 100)  # never lets another thread run


@real
async def test_a_timeout_kills_it_and_its_children(tmp_path):
    pids = tmp_path / "pids"
    run = await isolated(hangs, with_timeout(6), env=pids)
    assert isinstance(run.error, TaskTimeout)
    child, grandchild = pids.read_text().split()
    assert is_gone(child)
    wait_until(lambda: is_gone(grandchild), "the grandchild to die")


APP = """
    import os, re, sys
    from dataclasses import dataclass
    from cronroute import CronHandler, Tick

    handler = CronHandler()

    @dataclass
    class Answer:
        value: int

    @handler.task("* * * * *", isolate=True)
    def work():
        print(os.getpid(), flush=True)
        if os.environ.get("HANG"):
            re.match(r"(a*)*b", "a" * 100)
        return Answer(42)

    {guard}:
        print(handler.run_sync(Tick())["work"].result == Answer(42))
"""
GUARD = 'if __name__ == "__main__"'


def test_a_task_of_the_main_script_can_be_isolated(tmp_path):
    output, _ = python(script(tmp_path, APP.format(guard=GUARD))).communicate()
    assert output.split()[1:] == ["True"]


def test_a_script_without_a_main_guard_is_told_so(tmp_path):
    app = python(script(tmp_path, APP.format(guard="if True")), stderr=subprocess.STDOUT)
    assert '`if __name__ == "__main__":`' in app.communicate()[0]


def test_it_dies_with_its_parent(tmp_path):
    parent = python(script(tmp_path, APP.format(guard=GUARD)), env={**os.environ, "HANG": "1"})
    with parent:
        child = int(parent.stdout.readline())
        assert not is_gone(child)
        parent.kill()
    wait_until(lambda: is_gone(child), "the child to die")


def test_a_stuck_thread_does_not_keep_the_process_alive(tmp_path):
    source = """
        import time
        from cronroute import CronHandler, Task, Tick, with_timeout

        task = Task(lambda: time.sleep(600), "* * * * *", middleware=[with_timeout(0.1)])
        CronHandler({"stuck": task}).run_sync(Tick())
    """
    with python(script(tmp_path, source), stderr=subprocess.STDOUT) as app:
        assert "TaskTimeout" in app.communicate(timeout=100)[0]


def test_it_leaves_no_zombie_where_the_app_adopts_orphans(tmp_path):
    adopting = f"{GUARD} and not __import__('ctypes').CDLL(None).prctl(36, 1)"  # as PID 1 does
    source = APP.format(guard=adopting) + "        os.waitpid(-1, os.WNOHANG)\n"
    output, _ = python(script(tmp_path, source), stderr=subprocess.STDOUT).communicate()
    assert "True" in output
    assert "No child processes" in output


def leaves_a_worker(ctx):
    """Its worker inherits the pipe to the parent, and keeps it open."""
    folder, how = ctx.env
    if not (worker := os.fork()):
        if "setsid" in how:
            os.setsid()
        Path(folder, "forked").touch()
        time.sleep(120)
        os._exit(0)
    Path(folder, "worker").write_text(str(worker))
    wait_until(Path(folder, "forked").exists, "the worker to start")
    Path(folder, "ready").touch()
    if "dies" in how:
        dies()
    time.sleep(120)


@pytest.mark.parametrize("how", ["dies", "hangs setsid"])
@real
async def test_a_worker_that_outlives_it_does_not_hold_up_the_parent(how, tmp_path):
    async def stop_when_ready(ctx, call_next):
        call = asyncio.ensure_future(call_next(ctx))
        while "hangs" in how and not (tmp_path / "ready").exists():
            await asyncio.sleep(0.01)
        return await with_timeout(0.01 if "hangs" in how else 100)(ctx, lambda _: call)

    try:
        async with asyncio.timeout(60):
            run = await isolated(leaves_a_worker, stop_when_ready, env=(tmp_path, how))
    finally:
        if not is_gone(worker := int((tmp_path / "worker").read_text())):
            os.kill(worker, signal.SIGKILL)
    assert type(run.error) is (IsolationError if how == "dies" else TaskTimeout)
