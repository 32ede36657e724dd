"""AWS's samples must pass the strict models of AWS's own Powertools."""

import asyncio
from datetime import UTC, datetime

import pytest
from aws_lambda_powertools.utilities.data_classes import S3Event
from aws_lambda_powertools.utilities.parser import models

from cronroute import CronHandler
from cronroute.hosts import cloudflare
from cronroute.testing import samples


@pytest.mark.parametrize(
    "at", ["2027-03-01T09:00", "2027-03-01T10:00+01:00", datetime(2027, 3, 1, 9)]
)
def test_a_time_is_utc_unless_it_says_otherwise(at):
    rule = models.EventBridgeModel.model_validate(samples.eventbridge_rule(at))
    assert rule.time == datetime(2027, 3, 1, 9, tzinfo=UTC)
    assert samples.eventbridge_scheduler(at) == {"time": "2027-03-01T09:00:00Z"}
    assert samples.controller("0 9 * * *", at).scheduledTime == 1_803_891_600_000


def test_sqs():
    standard = models.SqsModel.model_validate(samples.sqs("Test message.", {"a": 1})).Records
    assert [record.body for record in standard] == ["Test message.", '{"a": 1}']
    assert standard[0].messageId != standard[1].messageId
    (fifo,) = models.SqsModel.model_validate(samples.sqs("test", queue="a.fifo", group="g")).Records
    assert fifo.attributes.MessageGroupId == "g"
    assert fifo.md5OfBody == "098f6bcd4621d373cade4e832627b4f6"


@pytest.mark.parametrize("name", ["ObjectCreated:Put", "ObjectRemoved:Delete"])
def test_s3(name):
    event = samples.s3("a/red flower+é.jpg", event=name)
    (record,) = models.S3Model.model_validate(event).Records
    assert (record.eventName, record.s3.object.key) == (name, "a/red+flower%2B%C3%A9.jpg")
    assert S3Event(event).object_key == "a/red flower+é.jpg"


def test_a_messages_first_outcome_stands():
    first, second = samples.queue_batch("a", "b").messages
    first.ack(), first.retry(), second.retry(delaySeconds=5), second.ack()
    assert (first.outcome, second.outcome, second.delay) == ("ack", "retry", 5)


def test_an_email_notes_what_a_task_does_with_it():
    handler, message = CronHandler(), samples.email("Grüße", subject="Hé")

    @handler.on("email")
    async def route(ctx):
        await ctx.trigger.raw.forward("team@example.com")
        ctx.trigger.raw.setReject(
            ctx.trigger.payload["subject"] + ctx.trigger.payload.get_content()
        )

    asyncio.run(cloudflare.email(handler, message, None))
    assert (message.forwarded, message.rejected) == (["team@example.com"], "HéGrüße\r\n")
