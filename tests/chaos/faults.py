"""What goes wrong. Each fault strikes while tasks run, and is then repaired."""

import random
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from signal import SIGKILL, SIGTERM

from tests.chaos.fleet import Fleet
from tests.chaos.replica import TTL
from tests.servers import redis_sentinels, redis_server, wait_until
from tests.stores.proxy import Proxy


def sigkill_mid_graph(fleet):
    slot = fleet.freeze_during("right.")
    fleet.stop(SIGKILL, slot)
    fleet.start(slot)


def sigstop_past_the_lease(fleet):
    slot = fleet.freeze_during("slow")
    time.sleep(TTL)
    wait_until(lambda: _slow_ones(fleet) > 1, "another replica to take the lease")
    fleet.thaw(slot)


def _slow_ones(fleet):
    return sum(a.task == "slow" and a.until == float("inf") for a in fleet.attempts())


def sigterm(fleet):
    slot = fleet.freeze_during("slow")
    fleet.stop(SIGTERM, slot)
    fleet.start(slot)


def all_replicas_down(fleet):
    fleet.wait_for_start("left.0")
    fleet.stop(SIGKILL, 0, 1, 2)
    time.sleep(TTL + 1)
    fleet.start(2)  # the one whose clock is behind
    fleet.wait_for_start("left.0")
    fleet.start(0, 1)


def rolling_deploy(fleet):
    fleet.version += 1
    for slot in (2, 0, 1):
        fleet.stop(SIGTERM, slot)
        fleet.start(slot)
        fleet.wait_for_start("publish.0")


def redis_restart(server, fleet):
    fleet.wait_for_start("left.0")
    server.stop()
    time.sleep(TTL)
    server.start()


def dropped_connections(proxies, fleet):
    chance, before = random.Random(fleet.version), sum(proxy.lost_replies for proxy in proxies)
    for proxy in proxies:
        proxy.lose_reply = lambda request: b"EVAL" in request and chance.random() < 0.3
    for _ in range(20):
        time.sleep(0.2)
        chance.choice(proxies).drop_connections()
    wait_until(lambda: sum(proxy.lost_replies for proxy in proxies) > before + 10, "lost replies")
    for proxy in proxies:
        proxy.lose_reply = lambda request: False


def one_replica_cut_off(proxies, fleet):
    proxy = proxies[fleet.wait_for_start("slow")]
    proxy.silent = True
    fleet.wait_for_start("slow")
    proxy.silent = False
    proxy.drop_connections()


def sentinel_failover_by_command(group, fleet):
    group.fail_over(kill=False)


def sentinel_failover_by_crash(group, fleet):
    group.fail_over(kill=True).start()


OF_PROCESSES = [
    sigkill_mid_graph,
    sigstop_past_the_lease,
    sigterm,
    all_replicas_down,
    rolling_deploy,
]


@contextmanager
def on_redis(folder):
    with redis_server() as server, ExitStack() as stack:
        proxies = [stack.enter_context(Proxy(server.port)) for _ in range(3)]
        faults = [
            partial(redis_restart, server),
            partial(dropped_connections, proxies),
            partial(one_replica_cut_off, proxies),
        ]
        yield [proxy.url for proxy in proxies], faults


@contextmanager
def on_sentinel(folder):
    with redis_sentinels(replicas=2) as group:
        faults = sentinel_failover_by_crash, sentinel_failover_by_command
        yield [group.url] * 3, [partial(fault, group) for fault in faults]


@contextmanager
def on_sqlite(folder):
    yield [str(folder / "cron.db")] * 3, []


STAGES = {"redis": on_redis, "sentinel": on_sentinel, "sqlite": on_sqlite}


def run(stage, folder, *, graphs, rounds=1, faults=OF_PROCESSES, switch_off=None, say=print):
    """Put a fleet through `faults` and those of the stage's own store, and give the evidence."""
    with (
        STAGES[stage](folder) as (targets, store_faults),
        Fleet(folder, targets, graphs, switch_off) as fleet,
    ):
        fleet.start(0, 1, 2)
        fleet.wait_for_recovery()
        for fault in (store_faults + faults) * rounds:
            say(f"{time.time():.0f} {stage}: {getattr(fault, 'func', fault).__name__}")
            fault(fleet)
            fleet.wait_for_recovery()
        return fleet.evidence()
