"""Results and the secrets in errors stay out of the store, the log and what is raised."""

import json
import logging
import traceback

import pytest

from cronroute import CronHandler, Event, Task, TickFailed, with_error_reporting, with_retry
from cronroute.stores import MemoryStore
from tests.support import HOURLY, Fleet, noop, report_of, rows_of, sleeper, tick, until, virtual

SECRET = "hunter2Zq9"
TOKEN = {"access_token": SECRET}


async def log_in():
    return TOKEN


def is_stored(store):
    return SECRET in json.dumps(rows_of(store))


@pytest.mark.parametrize("how", ["tick", "fire", "event"])
@virtual
async def test_a_result_reaches_its_dependent_but_not_the_store_or_the_log(how, caplog):
    caplog.set_level(logging.DEBUG)
    handler = CronHandler(store=(store := MemoryStore()))
    handler.on("shop")(handler.task(HOURLY)(log_in))
    handler.add("use", Task(lambda ctx: ctx.results["log_in"] == TOKEN, after="log_in"))
    trigger = Event("shop", "paid", TOKEN) if how == "event" else tick()
    report = await (handler.fire("log_in", TOKEN) if how == "fire" else handler(trigger))
    assert (report["log_in"].result, report["use"].result) == (TOKEN, True)
    assert not is_stored(store)
    assert [run.result for run in await handler.history()] == [None, None]
    assert SECRET not in caplog.text + str(report) + repr(report["log_in"])
    assert [record.run.result for record in caplog.records if hasattr(record, "run")] == [None] * 2


@pytest.mark.parametrize("how", ["tick", "fire", "event"])
@virtual
async def test_keep_result_records_only_that_tasks_result(how):
    handler = CronHandler(store=(store := MemoryStore()))
    handler.on("shop", task="count")(
        handler.task(HOURLY, name="count", keep_result=True)(sleeper(0, {"rows": 3}))
    )
    handler.add("log_in", Task(log_in, after="count"))
    trigger = Event("shop", "paid") if how == "event" else tick()
    await (handler.fire("count") if how == "fire" else handler(trigger))
    assert [run.result for run in await handler.history("count")] == [{"rows": 3}]
    assert not is_stored(store)


@pytest.mark.parametrize("keep", [1000, 1])
@pytest.mark.parametrize("first_try", ["fails", "is killed"])
@virtual
async def test_a_result_for_a_redelivery_is_kept_just_until_its_dependents_succeed(first_try, keep):
    fleet, seen = Fleet(keep=keep), []

    async def use(ctx):
        seen.append(ctx.results["log_in"])
        await sleeper(10)()
        assert len(seen) > 1

    first, second = fleet.replica(), fleet.replica()
    for replica in (first, second):
        replica.handler.on("shop")(log_in)
        replica.handler.add("use", Task(use, after="log_in"))
    first.send(event := Event("shop", "paid", id=1))
    await until(seconds=5)
    if first_try == "is killed":
        await first.kill()
    await until(minutes=1)
    assert [run.result for run in await second.handler.history("log_in")] == [None]
    assert (await second.send(Event("shop", "paid", id=2))).ok
    assert (await second.send(event))["use"].status == "succeeded"
    assert seen == [TOKEN] * 3
    assert not is_stored(fleet.store)


@virtual
async def test_an_alert_that_had_nothing_to_do_does_not_keep_a_result_stored():
    handler = CronHandler(store=(store := MemoryStore()))
    handler.on("shop")(log_in)
    handler.add("alert", Task(noop, after="log_in", run_if="failed"))
    await handler(Event("shop", "paid"))
    assert not is_stored(store)


MESSAGES = [
    "can't connect to postgresql://app:{}@db/shop",
    "redis://:{}@cache:6379/0 refused",
    "amqps://app:a/b@{}@broker/vhost",
    "postgresql+asyncpg://app%40corp:{}@db:5432/shop",
    "mongodb://app:12345{}@a:27017,b:27017/db",
    "403 for url: https://api.example.com/v1?api_key={}&page=2",
    "https://maps.example.com/geo?address=x&key={}",
    "https://example.com/cb?access_token={}#top",
    "https://example.com/?client_secret={}",
    "https://example.com/?apiKey={}",
    "https://bucket.example.com/f?X-Amz-Signature={}",
    "https://example.com/?subscription-key={}",
    "host=db user=app password={} dbname=shop",
    "host=db password='two {}'",
    "Server=db;Uid=app;Pwd={};",
    "DefaultEndpointsProtocol=https;AccountKey={}==;EndpointSuffix=x",
    "Authorization: Bearer {}",
    "authorization: Basic {}==",
    "headers={{'Authorization': 'Token {}'}}",
    "[(b'authorization', b'Bearer {}')]",
    '{{"refresh_token": "{}", "ok": false}}',
    "X-Api-Key: {}",
    "AWS_SECRET_ACCESS_KEY={}",
    "SECRET_KEY = '{}'",
    "x" * 470 + " postgresql://app:{}@db/shop",
    "first line\nhttps://app:{}@example.com",
]


@pytest.mark.parametrize("message", MESSAGES, ids=lambda text: text[-40:])
@virtual
async def test_a_secret_in_an_error_is_hidden_wherever_the_reason_goes(message, caplog):
    heard = []

    async def leaks():
        raise ConnectionError(message.format(SECRET))

    async def reporter(error, ctx):
        heard.append(error)

    task = Task(leaks, HOURLY, middleware=[with_error_reporting(reporter), with_retry(1)])
    handler = CronHandler({"a": task}, store=(store := MemoryStore()))
    with pytest.raises(TickFailed) as failed:
        await handler(tick())
    (run,) = await handler.history()
    shown = [run.reason, str(failed.value.report), *traceback.format_exception(failed.value)]
    assert SECRET[:5] not in "".join([*shown, caplog.text, *rows_of(store).values()])
    assert run.reason.startswith(f"ConnectionError: {message.format('')[:4]}")
    assert run.reason == failed.value.report["a"].reason
    assert SECRET in str(heard[0])  # a reporter gets the error itself


@pytest.mark.parametrize("how", ["cause", "note", "group", "background"])
@virtual
async def test_a_secret_further_down_an_error_is_hidden_too(how, caplog):
    inner = OSError(f"postgresql://app:{SECRET}@db/shop")

    async def raises():
        raise inner

    async def leaks(ctx):
        outer = ExceptionGroup("some", [inner]) if how == "group" else RuntimeError("no database")
        if how == "background":
            return ctx.wait_until(raises())
        if how == "note":
            outer.add_note(str(inner))
        raise outer from (inner if how == "cause" else None)

    handler = CronHandler({"a": Task(leaks, HOURLY)}, store=(store := MemoryStore()))
    with pytest.raises(TickFailed) as failed:
        await handler(tick())
    assert SECRET not in caplog.text + "".join(traceback.format_exception(failed.value))
    assert "db/shop" in caplog.text
    assert not is_stored(store)


@pytest.mark.parametrize(
    "message",
    [
        "404 for https://example.com:8443/users/a@b.example?page=2",
        "duplicate key value violates unique constraint",
        "the token has expired",
        "postgresql://db:5432/shop is down",
        "unknown key: colour",
    ],
)
@virtual
async def test_a_message_without_a_secret_is_left_whole(message):
    async def fails():
        raise OSError(message)

    report = await report_of(CronHandler({"a": Task(fails, HOURLY)})(tick()))
    assert report["a"].reason == f"OSError: {message}"
