from django.core.exceptions import ValidationError
from django.db import models

from cronroute import InvalidCron, parse_cron


def validate_cron(text):
    try:
        parse_cron(text)
    except InvalidCron as error:
        raise ValidationError(str(error), code="invalid_cron") from None


class Report(models.Model):
    name = models.CharField(max_length=100)
    schedule = models.CharField(max_length=200, validators=[validate_cron])
