"""`serve_in_thread` in a plain program."""

import threading

from cronroute import CronHandler, Task
from cronroute.stores import MemoryStore, SQLiteStore
from tests.servers import wait_until

EACH_SECOND = "* * * * * *"


def test_a_with_block_serves_and_then_waits_for_the_running_task():
    began, seen = threading.Event(), []

    def slow(ctx):
        began.set()
        wait_until(lambda: not server.is_serving, "the stop")
        seen.append(ctx.env)

    handler = CronHandler(store=MemoryStore())
    with handler.serve_in_thread("env") as server:
        handler.add("slow", Task(slow, EACH_SECOND))  # only now, as it uses `server`
        assert server.is_serving
        assert began.wait(60)
    assert seen == ["env"]
    server.stop()


def test_a_task_can_stop_its_own_server(tmp_path):
    has_stopped = threading.Event()

    def last():
        server.stop()
        has_stopped.set()

    handler = CronHandler(store=SQLiteStore(tmp_path / "cron.db"))
    with handler.serve_in_thread(grace="1h") as server:
        handler.add("last", Task(last, EACH_SECOND))
        assert has_stopped.wait(60)
        assert not server.is_serving


def test_a_forked_child_serves_only_if_it_asks_to(sh):
    sh.app("""
        import threading
        from cronroute.stores import SQLiteStore

        handler.store, ran = SQLiteStore("cron.db"), threading.Event()
        handler.task("* * * * * *", name="beat")(lambda: ran.set())
        server = handler.serve_in_thread()
        ran.wait()
        if child := os.fork():
            print("parent", server.is_serving, flush=True)
            server.stop()
            pathlib.Path("stopped").touch()
            sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        while not os.path.exists("stopped"):
            time.sleep(0.01)
        server.stop()
        ran = threading.Event()
        print("child", server.is_serving, handler.serve_in_thread().is_serving, ran.wait(60))
    """)
    done = sh("python jobs.py")
    assert done.stdout == "parent True\nchild False True True\n"
    assert done.stderr.count("forked after serve_in_thread()") == 1


def test_an_isolated_task_does_not_start_a_second_server(sh):
    sh.app("""
        import threading
        from cronroute.stores import SQLiteStore

        handler.store = SQLiteStore("cron.db")

        @handler.task("* * * * * *", isolate=True)
        def job():
            print("serving in the child:", server.is_serving, threading.active_count())

        server = handler.serve_in_thread()
    """)
    sh.start("python -c 'import jobs, time; time.sleep(600)'").wait_for("in the child: False 1")
