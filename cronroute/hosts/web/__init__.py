"""HTTP routes, webhooks and a status page for a handler, as one ASGI app."""

from cronroute import MissingDependency

try:
    import jinja2  # noqa: F401
    import starlette  # noqa: F401
except ImportError as error:
    raise MissingDependency(
        f"cronroute.hosts.web needs {error.name}, which comes with the `web` extra:"
        ' pip install ".[web]" in a clone of cronroute.'
    ) from error

from cronroute.hosts.web import verifiers
from cronroute.hosts.web.app import create_app
from cronroute.hosts.web.messages import Delivery
from cronroute.hosts.web.webhooks import Webhook, WebhookError

__all__ = ["Delivery", "Webhook", "WebhookError", "create_app", "verifiers"]
