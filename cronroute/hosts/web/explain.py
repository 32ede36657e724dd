"""The route behind the page's box that explains an expression."""

import re
from datetime import datetime
from itertools import islice

from starlette.requests import Request
from starlette.responses import Response

from cronroute import InvalidCron, Schedule, Tick, parse_cron
from cronroute.hosts.web import wording
from cronroute.hosts.web.arguments import Arguments, as_client_error
from cronroute.hosts.web.messages import reply
from cronroute.hosts.web.replies import iso
from cronroute.hosts.web.site import Site

DIALECTS = ("standard", "crontab", "croniter", "quartz", "aws", "cloudflare")


async def explain(site: Site, request: Request) -> Response:
    """`/explain`: describe an expression, and give its next three runs or why it has none."""
    arguments = Arguments(request.query_params)
    with as_client_error():
        try:
            schedule = parse_cron(
                arguments.text("cron") or "",
                timezone=arguments.zone(),
                dialect=arguments.text("dialect") or "standard",
                seed=arguments.text("seed"),
            )
        except InvalidCron as error:
            return _refusal(site, error)
        now = Tick().at.astimezone(site.handler.timezone)
        instants = list(islice(schedule.iter(now), 3))
        return reply(
            {
                "description": schedule.describe(),
                "next_runs": list(map(iso, instants)),
                "note": None if instants else _why_no_runs(schedule, now),
            }
        )


def _refusal(site: Site, error: InvalidCron) -> Response:
    return reply(
        {
            "error": site.redact(_for_a_form(str(error))),
            "field": error.field,
            "span": error.span,
            "hint": error.hint and site.redact(_for_a_form(error.hint)),
            "dialects": [name for name in DIALECTS if f"dialect={name!r}" in (error.hint or "")],
        },
        400,
    )


def _for_a_form(message: str) -> str:
    """Reword the advice that is written for a Python caller."""
    message = message.replace("pass seed=", "give a seed").replace("pass dialect=", "use dialect=")
    return re.sub(r"dialect='(\w+)'", r"the \1 dialect", message)


def _why_no_runs(schedule: Schedule, now: datetime) -> str:
    last = next(schedule.iter(now, reverse=True), None)
    return f"It has ended. Its last run was {wording.moment(last)}." if last else "It never runs."
