"""The liveness, readiness and metrics routes, for orchestrators and monitors. They need no API key."""

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from normserve import messages
from normserve.api.http.replies import Reply, json_reply
from normserve.api.http.request import HttpRequest
from normserve.api.http.routing import Routes, json_content
from normserve.api.metrics import exposition

routes = Routes()
_HEALTH = json_content(messages.Health)


@routes.add("GET", "/healthz", "service", "Is the process alive?", replies={200: ("The process is alive.", _HEALTH)})
async def alive(request: HttpRequest) -> Reply:
    return json_reply(messages.Health(status="alive"))


@routes.add(
    "GET",
    "/readyz",
    "service",
    "Is the server ready for traffic?",
    replies={200: ("The server is ready.", _HEALTH), 503: ("It is starting, draining or has no device.", _HEALTH)},
)
async def ready(request: HttpRequest) -> Reply:
    status = request.service.status
    return json_reply(messages.Health(status=status), 200 if status == "ready" else 503)


@routes.add(
    "GET",
    "/metrics",
    "service",
    "Prometheus metrics",
    replies={200: ("The metrics, in Prometheus's text format.", {"text/plain": {"schema": {"type": "string"}}})},
)
async def metrics(request: HttpRequest) -> Reply:
    return Reply([exposition(await request.service.scrape())], CONTENT_TYPE_PLAIN_0_0_4)
