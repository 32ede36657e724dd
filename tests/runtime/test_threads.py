import threading
from concurrent.futures import wait

import pytest

from cronroute.runtime.threads import Threads
from tests.support import python, script


def result_of(job):
    wait([job], 60)
    return job.result()


def test_a_pool_keeps_to_its_limit_and_drops_cancelled_work():
    pool, release, ran = Threads(2), threading.Event(), []

    def work():
        release.wait()
        return threading.get_ident()

    jobs = [pool.submit(work) for _ in range(20)]
    assert pool.submit(ran.append, 1).cancel()
    release.set()
    assert len({result_of(job) for job in jobs}) <= 2
    assert result_of(pool.submit(len, ran)) == 0


def test_threads_and_renewals_work_after_a_fork(tmp_path):
    source = """
        import os, time
        from cronroute import CronHandler, Task, Tick, with_lock
        from cronroute.stores import MemoryStore

        def run(seconds):
            lock = with_lock(MemoryStore(), ttl=1.5)
            task = Task(lambda: time.sleep(seconds), "* * * * *", middleware=[lock])
            print(CronHandler({"a": task}).run_sync(Tick()), flush=True)

        run(0)
        if os.fork():
            os.wait()
        else:
            run(2)
    """
    output, _ = python(script(tmp_path, source)).communicate(timeout=60)
    assert output.count("succeeded") == 2


def test_work_goes_on_when_the_system_allows_no_more_threads(monkeypatch):
    pool, release = Threads(), threading.Event()
    first = pool.submit(release.wait)

    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    jobs = [pool.submit(abs, -n) for n in range(5)]
    release.set()
    assert [result_of(job) for job in (first, *jobs)] == [True, 0, 1, 2, 3, 4]


def test_a_call_tells_each_listener_once_however_it_ends(caplog):
    pool, release, heard = Threads(1), threading.Event(), []
    running, waiting = pool.submit(release.wait), pool.submit(abs, 1)
    failing = pool.submit(int, "x")
    for call in (running, waiting, failing):
        call.add_done_callback(lambda _: 1 / 0)  # it stops neither the others nor the thread
        call.add_done_callback(heard.append)
    assert waiting.cancel() and waiting.cancel() and waiting.cancelled()
    release.set()
    with pytest.raises(ValueError, match="'x'"):
        result_of(failing)
    assert result_of(pool.submit(abs, -1)) == 1
    assert not running.cancel()
    running.add_done_callback(heard.append)
    assert heard == [waiting, running, failing, running]
    assert len(caplog.records) == 3
