"""Routes for orchestrators and monitors. They need no key."""

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from normserve import messages
from normserve.api.http.replies import Reply, json_reply
from normserve.api.http.request import HttpRequest
from normserve.api.http.routing import Routes, json_content

routes = Routes()
_HEALTH = json_content(messages.Health)


@routes.add("GET", "/healthz", "service", "Is the process alive?", replies={200: ("It is.", _HEALTH)})
async def alive(request: HttpRequest) -> Reply:
    return json_reply(messages.Health(status="alive"))


@routes.add(
    "GET", "/readyz", "service", "Should it get traffic?", replies={200: ("Yes.", _HEALTH), 503: ("No.", _HEALTH)}
)
async def ready(request: HttpRequest) -> Reply:
    service = request.service
    if service.ready:
        return json_reply(messages.Health(status="ready"))
    all_down = service.engine.pool.devices and all(device.state == "down" for device in service.engine.pool.devices)
    health = messages.Health(status="draining" if service.draining else "no device" if all_down else "starting")
    return json_reply(health, 503)


@routes.add(
    "GET",
    "/metrics",
    "service",
    "Prometheus metrics",
    replies={200: ("Text.", {"text/plain": {"schema": {"type": "string"}}})},
)
async def metrics(request: HttpRequest) -> Reply:
    return Reply([generate_latest(request.service.metrics.registry)], CONTENT_TYPE_PLAIN_0_0_4)
