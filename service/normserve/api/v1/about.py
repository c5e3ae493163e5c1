"""The routes that describe the server: its operators, devices, version and limits."""

from inspect import getdoc

from normserve import messages
from normserve.api.http.replies import Reply, json_reply
from normserve.api.http.request import HttpRequest
from normserve.api.http.routing import Routes, json_content
from normserve.operators import OPERATORS

routes = Routes()


def describe_operators() -> messages.Operators:
    items: list[messages.OperatorDescription] = [
        {
            "name": name,
            "description": getdoc(kind) or "",
            "tensors": [{"name": slot.name, "optional": slot.optional} for slot in kind.slots],
            "attributes": [
                {"name": key, "optional": not info.is_required()} for key, info in kind.model_fields.items()
            ],
            "outputs": kind.results,
        }
        for name, kind in OPERATORS.items()
    ]
    return {"items": items, "next": None}


@routes.add(
    "GET",
    "/v1/operators",
    "service",
    "List the operators",
    replies={200: ("All operators.", json_content(messages.Operators))},
)
async def list_operators(request: HttpRequest) -> Reply:
    return json_reply(describe_operators())


@routes.add(
    "GET", "/v1/devices", "service", "List the devices", replies={200: ("All devices.", json_content(messages.Devices))}
)
async def list_devices(request: HttpRequest) -> Reply:
    return json_reply(await request.engine.list_devices())


@routes.add(
    "GET",
    "/v1/info",
    "service",
    "Show the version and limits",
    replies={200: ("The version and limits.", json_content(messages.Info))},
)
async def show_info(request: HttpRequest) -> Reply:
    return json_reply(request.engine.info())
