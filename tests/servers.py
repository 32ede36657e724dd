"""Real Redis and Valkey servers, on free loopback ports. A missing program fails the test."""

import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

HOST = "127.0.0.1"
PATIENCE = 60


def free_port():
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


def wait_until(condition, what):
    """The first true value of `condition()`. A Redis error counts as "not yet"."""
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        with suppress(redis.RedisError):
            if value := condition():
                return value
        time.sleep(0.02)
    raise TimeoutError(f"Gave up waiting for {what}.")


class Server:
    """One server process. It keeps its port and its files from one start to the next."""

    def __init__(self, folder, program, settings, *, password=None, flags=()):
        found = shutil.which(program)
        assert found, f"These tests need {program} on PATH."
        self.folder, self.port, self.process = folder, free_port(), None
        self.url = f"redis://{HOST}:{self.port}"
        self.address = f"{HOST}:{self.port}"
        lines = [f"bind {HOST}", f"port {self.port}", f'dir "{folder}"', *settings]
        if password:
            lines.append(f'requirepass "{password}"')
        (folder / "server.conf").write_text("\n".join(lines) + "\n")
        self._command = [found, folder / "server.conf", *flags]
        self.client = redis.Redis(
            HOST,
            self.port,
            password=password,
            protocol=2,
            decode_responses=True,
            socket_timeout=10,
            retry=Retry(NoBackoff(), 0),
        )

    def start(self):
        log = self.folder / "server.log"
        with log.open("a") as output:
            self.process = subprocess.Popen(self._command, stdout=output, stderr=output)

        def answers():
            assert self.process.poll() is None, log.read_text()
            return self.client.ping()

        wait_until(answers, f"the server on port {self.port}")

    def stop(self, how=signal.SIGKILL):
        self.client.connection_pool.disconnect()
        if self.process:
            self.process.send_signal(how)
            self.process.wait()

    def is_up(self):
        return self.process.poll() is None


@contextmanager
def _running(program, settings, **options):
    with tempfile.TemporaryDirectory(prefix="cronroute-") as folder:
        server = Server(Path(folder), program, settings, **options)
        try:
            server.start()
            yield server
        finally:
            server.stop()


def redis_server(*settings, program="redis-server", persistent=True, password=None):
    """A standalone server. If `persistent`, what it acknowledged outlives `stop()`."""
    base = ['save ""', f"appendonly {'yes' if persistent else 'no'}", "repl-diskless-sync-delay 0"]
    if persistent:
        base.append("appendfsync no")  # the process is killed, but never the machine
    return _running(program, [*base, *settings], password=password)


def valkey_server(*settings, **options):
    return redis_server(*settings, program="valkey-server", **options)


class SentinelSet:
    service = "main"

    def __init__(self, nodes, sentinels):
        self.nodes, self.sentinels = nodes, sentinels
        self.addresses = [(HOST, sentinel.port) for sentinel in sentinels]
        self.url = f"redis+sentinel://{','.join(s.address for s in sentinels)}/{self.service}"

    def _views(self):
        return [s.client.sentinel_master(self.service) for s in self.sentinels if s.is_up()]

    def master(self):
        """The master, once every sentinel names the same healthy one."""

        def agreed():
            views = {(view["port"], view["flags"]) for view in self._views()}
            return next((n for n in self.nodes if views == {(n.port, "master")}), None)

        return wait_until(agreed, "the sentinels to agree")

    def settle(self):
        """Wait until a failover could succeed."""

        def ready():
            port = self.master().port
            others = [node for node in self.nodes if node.is_up() and node.port != port]
            links = [node.client.info("replication") for node in others]
            return all(
                (link.get("master_port"), link.get("master_link_status")) == (port, "up")
                for link in links
            ) and all(
                view["num-other-sentinels"] == len(self.sentinels) - 1
                and view["num-slaves"] == len(self.nodes) - 1
                for view in self._views()
            )

        wait_until(ready, "the replicas to follow their master")

    def fail_over(self, *, kill):
        """Replace the master: kill it, or ask a sentinel to while it still takes writes."""
        self.settle()
        old = self.master()
        if kill:
            old.stop()
        else:
            ask = self.sentinels[-1].client.execute_command
            wait_until(lambda: ask("SENTINEL", "FAILOVER", self.service), "a failover to start")
        wait_until(lambda: self.master() is not old, "a new master")
        return old


@contextmanager
def redis_sentinels(*, replicas=1, password=None, sentinel_password=None, down_after=1):
    """A master, its replicas and three sentinels."""
    name = SentinelSet.service
    settings = [f'masterauth "{password}"'] if password else []
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(redis_server(*settings, password=password))
            for _ in range(replicas + 1)
        ]
        for node in nodes[1:]:
            node.client.replicaof(HOST, nodes[0].port)
        wait_until(lambda: len(nodes[0].client.role()[2]) == replicas, "the replicas to connect")
        watch = [
            f"sentinel monitor {name} {HOST} {nodes[0].port} 2",
            f"sentinel down-after-milliseconds {name} {round(down_after * 1000)}",
            f"sentinel failover-timeout {name} 4000",
            *([f'sentinel auth-pass {name} "{password}"'] if password else []),
        ]
        options = {"flags": ["--sentinel"], "password": sentinel_password}
        sentinels = [
            stack.enter_context(_running("redis-server", watch, **options)) for _ in range(3)
        ]
        yield SentinelSet(nodes, sentinels)


class Cluster:
    def __init__(self, nodes):
        self.nodes = nodes
        self.url = f"redis+cluster://{','.join(node.address for node in nodes)}"


@contextmanager
def redis_cluster(*, masters=3, replicas=0):
    """Masters that share the slots. Node `masters + i` is a replica of node `i`."""
    with ExitStack() as stack:
        buses = [free_port() for _ in range(masters + replicas)]
        settings = ["cluster-enabled yes", "cluster-node-timeout 3000"]
        nodes = [stack.enter_context(redis_server(*settings, f"cluster-port {b}")) for b in buses]

        def ask(node, *words):
            return node.client.execute_command("CLUSTER", *words)

        for i, node in enumerate(nodes):
            ask(node, "SET-CONFIG-EPOCH", i + 1)
        for i, node in enumerate(nodes[:masters]):
            ask(node, "ADDSLOTSRANGE", 16384 * i // masters, 16384 * (i + 1) // masters - 1)
        for node in nodes[1:]:
            ask(node, "MEET", HOST, nodes[0].port, buses[0])
        for master, replica in zip(nodes, nodes[masters:], strict=False):
            wait_until(lambda m=master, r=replica: ask(r, "REPLICATE", ask(m, "MYID")), "a replica")

        def formed(node):
            known = sum(len(shard) - 2 for shard in ask(node, "SLOTS"))
            return "cluster_state:ok" in ask(node, "INFO") and known >= masters

        wait_until(lambda: all(map(formed, nodes)), "the cluster to form")
        yield Cluster(nodes)
