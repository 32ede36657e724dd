"""Claims for events. A sender redelivers on failure, so only a success or a live run stands."""

from collections.abc import Sequence

from cronroute.fleet.claims import Claim, Terms, settle
from cronroute.fleet.rows import Status, TaskRows, whole
from cronroute.fleet.transactions import Steps
from cronroute.stores.protocol import Change


def claiming_event(
    event: str, terms: Terms, claims: Sequence[Claim], change: Change
) -> Steps[None]:
    """Claim what is left of a group for the event with this digest."""
    session, name = claims[0].session, terms.name
    found = yield [key for c in claims for key in (c.rows.event_ids + event, c.rows.event_count)]
    names = found[::2]
    for claim, earlier_name in zip(claims, names, strict=True):
        claim.key = claim.rows.events + (earlier_name or name)
    keys = [claim.key for claim, earlier_name in zip(claims, names, strict=True) if earlier_name]
    records = yield from settle(change, zip(keys, (yield keys), strict=True))
    standing = {
        key: record
        for key, record in records.items()
        if record.status in (Status.SUCCEEDED, Status.RUNNING) and not session.owns(record.owner)
    }
    running = next((r for r in standing.values() if r.status == Status.RUNNING), None)
    for claim, earlier_name, kept in zip(claims, names, found[1::2], strict=True):
        claim.earlier = standing.get(claim.key, running)
        claim.won, claim.busy = claim.earlier is None, running is not None
        if claim.won:
            change.put[claim.key] = claim.record(terms)
            if not earlier_name:
                change.put[claim.rows.event_ids + event] = name
                yield from _count(change, claim.rows, int(kept or 0) + 1, session.store.keep)


def _count(change: Change, rows: TaskRows, kept: int, keep: int) -> Steps[None]:
    if kept == 1:
        change.put[rows.listing] = "1"
    if kept > keep:
        oldest = dict((yield whole(rows.events, kept - keep, descending=False)))
        change.expect.update(oldest)
        for key, record in (yield from settle(change, oldest.items())).items():
            if record.status != Status.RUNNING:  # or its redelivery would run beside it
                change.put[key] = change.put[rows.event_ids + record.details["digest"]] = None
                kept -= 1
    change.put[rows.event_count] = str(kept)
