"""Three replica processes, and what they have logged."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from cronroute import CronHandler
from tests.chaos.checker import Attempt, Evidence
from tests.chaos.replica import TTL, open_store
from tests.servers import wait_until

SKEWS = (1, 1, -1)  # two race for every instant, and the third comes 2 s late
CRASHES = ("broke off", "couldn't look for", "asyncio ERROR", "Exception ignored", "never awaited")


class Fleet:
    def __init__(self, folder, targets, graphs, switch_off=None):
        self.version = 1
        self.processes = [None] * len(SKEWS)
        self._folder, self._targets, self._graphs = folder, targets, graphs
        self._switch_off = switch_off
        self._attempts, self._ready, self._freezes, self._crashes = {}, set(), [], []
        self._frozen_at = {}
        self._log = (folder / "tasks.log").open("w+")
        self._unread = ""

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for process in filter(None, self.processes):
            process.kill()
            process.wait()
        self._log.close()

    def start(self, *slots):
        for slot in slots:
            options = {
                "target": self._targets[slot],
                "log": self._log.name,
                "version": self.version,
                "graphs": self._graphs,
                "skew": SKEWS[slot],
                "switch_off": self._switch_off,
            }
            with (self._folder / f"replica{slot}.log").open("a") as output:
                self.processes[slot] = subprocess.Popen(
                    [sys.executable, "-m", "tests.chaos.replica", json.dumps(options)],
                    cwd=Path(__file__).parents[2],
                    stderr=output,
                )

        def ready():
            self._read_log()
            return all(self.processes[slot].pid in self._ready for slot in slots)

        wait_until(ready, "the replicas to start")

    def stop(self, how, *slots):
        for slot in slots:
            self.processes[slot].send_signal(how)
            if slot in self._frozen_at:
                self.thaw(slot)
        for slot in slots:
            process = self.processes[slot]
            if process.wait(60) != (-how if how == signal.SIGKILL else 0):
                self._crashes.append(f"replica {slot} ended with status {process.returncode}")
            ended = time.monotonic()
            for attempt in self._open(process.pid):
                attempt.until = ended

    def freeze_during(self, task):
        """Freeze a replica while it runs a task whose name starts so, and give its slot."""

        def caught():
            for slot, process in enumerate(self.processes):
                if self._open(process.pid, task):
                    self._frozen_at[slot] = time.monotonic()
                    process.send_signal(signal.SIGSTOP)
                    os.waitid(os.P_PID, process.pid, os.WSTOPPED)
                    if self._open(process.pid, task):
                        return [slot]
                    self.thaw(slot)
            return None

        return wait_until(caught, f"a replica to run {task}")[0]

    def thaw(self, slot):
        self.processes[slot].send_signal(signal.SIGCONT)
        self._freezes.append(
            (self.processes[slot].pid, self._frozen_at.pop(slot), time.monotonic())
        )

    def wait_for_start(self, task):
        """Wait for a new run of the task, and give the slot of its replica."""
        now = time.monotonic()
        (pid, *_) = wait_until(
            lambda: [a.pid for a in self.attempts() if a.at > now and a.task == task],
            f"{task} to start",
        )
        return [process.pid for process in self.processes].index(pid)

    def wait_for_recovery(self):
        self.wait_for_start("left.0")
        self.wait_for_start("publish.0")

    def attempts(self):
        self._read_log()
        return self._attempts.values()

    def _read_log(self):
        *lines, self._unread = (self._unread + self._log.read()).split("\n")
        for facts in map(json.loads, lines):
            if "ready" in facts:
                self._ready.add(facts["ready"])
            elif "finished" in facts:
                attempt = self._attempts[facts["id"]]
                attempt.until, attempt.finished = facts["at"], facts["finished"]
            else:
                self._attempts[facts["id"]] = Attempt(**facts)

    def _open(self, pid, task=""):
        return [
            attempt
            for attempt in self.attempts()
            if attempt.pid == pid
            and attempt.until == float("inf")
            and attempt.task.startswith(task)
        ]

    def evidence(self):
        """Stop the replicas, and gather what they left."""
        self.stop(signal.SIGTERM, *range(len(SKEWS)))
        handler = CronHandler(store=open_store(self._targets[0]))
        expired = time.monotonic() + TTL + 1
        while asyncio.run(handler.history(status="running")) and time.monotonic() < expired:
            time.sleep(0.2)
        for log in self._folder.glob("replica*.log"):
            lines = log.read_text().splitlines()
            self._crashes += [line for line in lines if any(sign in line for sign in CRASHES)]
        history = asyncio.run(handler.history(limit=10**7))
        return Evidence(self._graphs, list(self.attempts()), history, self._freezes, self._crashes)
