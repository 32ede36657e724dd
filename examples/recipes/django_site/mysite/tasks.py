from datetime import timedelta

from django.contrib.auth.models import User
from django.core.management import call_command
from django.db import transaction
from mysite.cron import handler

from cronroute import with_scope


@handler.task("0 4 * * *")
def clear_sessions():
    call_command("clearsessions")


@handler.task("30 4 * * *", middleware=[with_scope(transaction.atomic)])
def close_idle_accounts(ctx):
    idle = User.objects.filter(last_login__lt=ctx.scheduled_at - timedelta(days=365))
    ctx.log.info("closed %d accounts", idle.filter(is_active=True).update(is_active=False))
