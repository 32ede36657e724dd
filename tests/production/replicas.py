"""Three `cronroute run` processes on one PostgreSQL, and the commands that an operator types."""

import json
import time
from typing import NamedTuple

from tests.servers import wait_until

# Tasks call this, so that the tests know what really ran without trusting the store.
NOTE_RUN = """
import json, os, pathlib, time

def note_run(ctx):
    with open("runs.log", "a") as log:
        log.write(json.dumps([ctx.task, ctx.scheduled_at.timestamp(), os.getpid()]) + "\\n")
"""


class Noted(NamedTuple):
    task: str
    at: float
    pid: int


class Replicas:
    def __init__(self, sh, app, variables, options=""):
        self.sh, self.app, self.variables, self.options = sh, app, variables, options
        self.running = []

    def start(self, count=3):
        line = f"cronroute run {self.app} {self.options}"
        started = [self.sh.start(line, **self.variables) for _ in range(count)]
        self.running += started
        for replica in started:
            replica.wait_for("INFO serving")

    def stop(self, count=3):
        """Stop the oldest ones, as a deploy does."""
        stopping, self.running = self.running[:count], self.running[count:]
        for replica in stopping:
            replica.terminate()
        assert [replica.wait() for replica in stopping] == [0] * count

    def line(self, command, arguments=""):
        return f"cronroute {command} {self.app} {arguments} {self.options}"

    def ask(self, command, arguments="", code=0, **variables):
        """Run a command, and return its JSON."""
        return self.sh.json(self.line(command, arguments), code, **self.variables, **variables)

    def noted(self, task=None):
        path = self.sh.folder / "runs.log"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        runs = [Noted(*json.loads(line)) for line in lines]
        return [run for run in runs if task in (None, run.task)]

    def wait_for_new_runs(self, task, count=1):
        """Wait for runs whose scheduled time is still to come."""
        now = time.time()
        wait_until(lambda: sum(run.at > now for run in self.noted(task)) >= count, f"{task} to run")

    def assert_nothing_ran_twice(self, task=None):
        runs = [run[:2] for run in self.noted(task)]
        assert len(runs) == len(set(runs))
