"""Real processes and signals, on one SQLite file."""

import asyncio
import signal
from contextlib import contextmanager

from cronroute import CronHandler
from cronroute.stores import SQLiteStore
from tests.support import python, script

APP = """
    import asyncio, ctypes, signal, sys, time
    from cronroute import CronHandler, Task, Tick, with_error_reporting, with_lock
    from cronroute.stores import SQLiteStore

    mode, store = sys.argv[1], SQLiteStore("cronroute.db")

    def say(*words):
        sys.stdout.write(" ".join(map(str, words)) + "\\n")
        sys.stdout.flush()

    def work(ctx):
        say("began", ctx.task)
        if "stuck" in mode:
            time.sleep(600)
        if mode == "frozen":
            ctypes.PyDLL(None).sleep(2)  # a C call that holds the GIL

    def report(error, ctx):
        say("heard", ctx.task, error.run.status if hasattr(error, "run") else repr(error))

    middleware = [with_error_reporting(report)]
    tasks = {"a": Task(work, "* * * * * *")}
    if "successor" not in mode:
        middleware.append(with_lock(store, ttl=1 if mode == "frozen" else 3))
    handler = CronHandler(tasks, store=store, middleware=middleware)

    async def main():
        if mode == "frozen":
            return await handler(Tick(cron="* * * * * *"))
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
        async with handler.serving(grace=0.1):
            await stop.wait()

    stop = asyncio.Event()
    asyncio.run(main())
"""


@contextmanager
def running(folder, *args):
    with python(script(folder, APP), *args) as process:
        try:
            yield process
        finally:
            process.kill()


def history(folder):
    return asyncio.run(CronHandler(store=SQLiteStore(folder / "cronroute.db")).history())


def test_a_peer_announces_a_process_that_was_killed(tmp_path):
    with running(tmp_path, "stuck") as victim:
        assert victim.stdout.readline() == "began a\n"
    with running(tmp_path, "peer") as peer:
        lines = (line for line, _ in zip(peer.stdout, range(20), strict=False))
        assert "heard a lost\n" in lines


def test_after_sigterm_in_mid_run_of_a_thread_the_successor_does_not_wait_out_the_lease(tmp_path):
    with running(tmp_path, "stuck, with a successor") as first:
        assert first.stdout.readline() == "began a\n"
        first.send_signal(signal.SIGTERM)
        assert first.wait() == 0
        assert "heard a cancelled\n" in first.stdout
    before = len(history(tmp_path))
    with running(tmp_path, "successor") as second:
        assert "began a\n" in second.stdout
    statuses = [run.status for run in history(tmp_path)[:-before]]
    assert statuses.count("skipped") <= 1


def test_a_thread_that_froze_its_process_is_recorded_as_it_ended(tmp_path):
    with running(tmp_path, "frozen") as process:
        process.wait()
    assert [run.status for run in history(tmp_path)] == ["succeeded"]
