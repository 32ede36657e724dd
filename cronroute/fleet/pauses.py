"""Pausing a task, or one stored schedule. Each claim checks it, so it holds on every replica."""

import math
from functools import partial

from cronroute.core.node import Node
from cronroute.core.router import Router
from cronroute.errors import ValidationError
from cronroute.fleet.declarations import declared
from cronroute.fleet.format import Pause, read_state, write_state
from cronroute.fleet.progress import Progress
from cronroute.fleet.state import noting_followers
from cronroute.fleet.stored.nodes import Target, find_target
from cronroute.fleet.transactions import Steps, Transactions
from cronroute.runtime.clock import clock
from cronroute.runtime.failures import LONGEST_REASON
from cronroute.runtime.secrets import hide_secrets
from cronroute.stores.protocol import Change, Store


async def pause(
    store: Store, router: Router, name: str, schedule_id: str | None, reason: str | None
) -> None:
    if reason is not None and not (isinstance(reason, str) and len(reason) <= LONGEST_REASON):
        raise ValidationError(f"A pause's reason is text of up to {LONGEST_REASON} characters.")
    target = await find_target(store, router, name, schedule_id)
    why = hide_secrets(reason.strip()) if reason and reason.strip() else None

    def pausing(change: Change) -> Steps[None]:
        yield from target.check_exists()
        keys = [target.rows_of(node).state for node in _with_followers(router, target)]
        own, *followers = map(read_state, (yield keys))
        since = own.paused.since if own.paused else round(clock().time(), 3)
        change.put[keys[0]] = write_state(own._replace(paused=Pause(since, why)))
        # Its followers can't run either, so their instants must not count as missed.
        for key, state in zip(keys[1:], followers, strict=True):
            upstream = tuple(sorted({*state.paused_upstream, name}))
            change.put[key] = write_state(state._replace(paused_upstream=upstream))

    if target.rows:
        names = [node.name for node in _with_followers(router, target)]
        await Transactions(store).run([partial(noting_followers, target.rows, names)])
    await Transactions(store).run([pausing])


async def resume(store: Store, router: Router, name: str, schedule_id: str | None) -> None:
    target = await find_target(store, router, name, schedule_id)
    await Transactions(store).run([partial(_resuming, store, router, target)])


def _resuming(store: Store, router: Router, target: Target, change: Change) -> Steps[None]:
    yield from target.check_exists()
    now = math.floor(clock().time())
    for node in _with_followers(router, target):
        rows, is_target = target.rows_of(node), node.name == target.node.name
        head, state = yield [rows.head, rows.state]
        if is_target and not read_state(state).paused:
            return
        progress = Progress(rows, head, state, rows.keep(store), now, now)
        if progress.needs_loading:
            yield from progress.load(change)
        if node.schedules:  # what it has not seen yet fell within the pause
            yield from progress.advance(change, declared(node).timing, None)
        upstream = tuple(set(progress.state.paused_upstream) - {target.node.name})
        progress.state = progress.state._replace(
            paused=None if is_target else progress.state.paused,
            paused_upstream=upstream,
            since=now,
            resumed=now,
        )
        progress.save(change)


def _with_followers(router: Router, target: Target) -> list[Node]:
    """The task, and then each one that can't run without it."""
    found, names = [target.node], {target.node.name}
    with router.lock:
        for node in found:
            for other in node.dependents.values():
                if other.follows and other.name not in names:
                    names.add(other.name)
                    found.append(target.adapt(other))
    return found
