"""The translation, on samples. test_cloudflare_pyodide.py runs it on the real parts."""

import asyncio
from datetime import UTC, datetime

import pytest

from cronroute import CronHandler, NotHandled, Task, TickFailed, UnroutedTick, parse_cron
from cronroute.hosts.cloudflare import email, queue, scheduled, tail
from cronroute.stores import D1Store, MemoryStore
from cronroute.testing import samples

MONDAY = datetime(2027, 3, 1, 9, tzinfo=UTC)


def noting(schedule):
    seen = []
    return {"a": Task(lambda ctx: seen.append(ctx.scheduled_at), schedule)}, seen


def listening(source, name="*"):
    handler, seen = CronHandler(store=MemoryStore()), []

    @handler.on(source, name)
    def work(ctx):
        seen.append(ctx.trigger)
        if ctx.env == "broken" or ctx.trigger.payload == "bad":
            raise OSError("no good")

    return handler, seen


def tick(handler, cron, at):
    assert asyncio.run(scheduled(handler, samples.controller(cron, at), None)) is None


def outcomes(handler, batch):
    assert asyncio.run(queue(handler, batch, None)) is None
    return [message.outcome for message in batch.messages]


@pytest.mark.parametrize("second", ["00", "30", "55", "59.999"])
@pytest.mark.parametrize("cron", ["* * * * *", ""])
def test_a_time_belongs_to_its_own_minute(cron, second):
    tasks, seen = noting("* * * * *")
    tick(CronHandler(tasks), cron, f"2027-03-01T09:00:{second}Z")
    assert seen == [MONDAY]


@pytest.mark.parametrize("driven_by", [None, ["0 9 * * MON"]])
def test_sunday_is_weekday_one(driven_by):
    tasks, seen = noting("0 9 * * 1")
    handler = CronHandler(tasks, driven_by=driven_by)
    tick(handler, "0 9 * * 2", MONDAY)
    tick(handler, "0 9 * * mon", MONDAY)
    with pytest.raises(UnroutedTick, match="Sunday"):
        tick(handler, "0 9 * * 1", MONDAY)
    assert seen == [MONDAY] * 2


@pytest.mark.parametrize(
    "schedule", ["0 9 * * 0,6", "0 9 * * 5L", "0 9 * * 1#2", "0 9 LW * *", "0 9 1 * 1"]
)
def test_proposed_triggers_serve_both_the_configuration_and_driven_by(schedule):
    tasks, seen = noting(schedule)
    triggers = CronHandler(tasks).triggers("cloudflare")
    handler, end = CronHandler(tasks, driven_by=triggers), MONDAY.replace(month=5)
    for text in triggers:
        for at in parse_cron(text, dialect="cloudflare").between(MONDAY, end):
            tick(handler, text, at)
    assert sorted(seen) == list(parse_cron(schedule).between(MONDAY, end))


def test_the_empty_env_parameter_is_named_as_the_cause():
    handler = CronHandler(noting("* * * * *")[0], store=lambda env: D1Store(env.DB))
    with pytest.raises(TickFailed, match=r"pass self\.env"):
        tick(handler, "* * * * *", MONDAY)


def test_each_message_is_acknowledged_or_retried(caplog):
    handler, seen = listening("queue", "jobs")
    batch = samples.queue_batch({"a": 1}, "bad", '{"cut": ', {"bucket": "b", "action": "mine"})
    assert outcomes(handler, batch) == ["ack", "retry", "ack", "ack"]
    assert [event.payload for event in seen] == [message.body for message in batch.messages]
    outcomes(handler, batch)
    assert [event.payload for event in seen[4:]] == ["bad"]
    assert outcomes(handler, samples.queue_batch("a", queue="other")) == ["retry"]
    assert "@handler.on('queue', 'other')" in caplog.text


def test_a_message_that_is_running_elsewhere_waits_before_it_comes_again():
    handler, first, second = CronHandler(store=MemoryStore()), *map(samples.queue_batch, "aa")
    second.messages[0].id = first.messages[0].id

    @handler.on("queue")
    async def work():
        await queue(handler, second, None)

    assert outcomes(handler, first) == ["ack"]
    assert (second.messages[0].outcome, second.messages[0].delay) == ("retry", 60)


def test_a_notification_from_r2_runs_once_however_many_messages_carry_it():
    handler, seen = listening("r2")
    put, delete = samples.r2("a+b %20.txt", size=3), samples.r2("a", action="DeleteObject")
    assert outcomes(handler, samples.queue_batch(put, put, delete)) == ["ack"] * 3
    etag = put["object"]["eTag"]
    assert [(event.name, event.payload) for event in seen] == [
        ("PutObject", {"bucket": "uploads", "key": "a+b %20.txt", "size": 3, "etag": etag}),
        ("DeleteObject", {"bucket": "uploads", "key": "a", "size": None, "etag": None}),
    ]


def test_an_email_is_the_same_only_with_the_same_id_and_content():
    handler, seen = listening("email", "inbox@*")
    text = b"Message-ID: <1@example.org>\r\nSubject: Caf\xe9\r\n\r\n"
    for each in (
        text + b"one",
        b"Received: again\r\n" + text + b"one",
        text + b"two",
        b"\r\nno headers",
        b"\r\nno headers",
    ):
        asyncio.run(email(handler, samples.Email("a@example.org", "Inbox@example.com", each), None))
    bodies = [event.payload.get_content() for event in seen]
    assert bodies == ["one", "two", "no headers", "no headers"]


def test_an_email_that_is_not_handled_fails_the_invocation():
    handler, _ = listening("email", "inbox@*")
    with pytest.raises(NotHandled, match=r"'other@example\.com'"):
        asyncio.run(email(handler, samples.email(to="other@example.com"), None))
    with pytest.raises(TickFailed):
        asyncio.run(email(handler, samples.email(), "broken"))


def test_every_tail_item_is_delivered_before_a_failure_is_raised():
    handler, seen = listening("tail", "exception")
    events = samples.tail("exception") + samples.tail() + samples.tail("exception", script="b")
    with pytest.raises(TickFailed):
        asyncio.run(tail(handler, events, "broken"))
    assert [event.payload["scriptName"] for event in seen] == ["api", "b"]
