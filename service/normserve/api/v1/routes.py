"""The routes of /v1. Those of the operators are generated from their declarations."""

from functools import partial
from inspect import getdoc
from typing import Any

from pydantic import BaseModel

from normserve.api import examples, lifecycle, running
from normserve.api.http.replies import JSON, Reply, json_reply
from normserve.api.http.request import Call
from normserve.api.http.routing import Routes, json_content, parameter, ref
from normserve.api.service import VERSION
from normserve.api.v1 import messages
from normserve.api.v1.decoding import read_inputs, request_format
from normserve.api.v1.encoding import MULTIPART, NPY, SAFETENSORS
from normserve.engine.requests.schema import (
    DEVICE_PATTERN,
    CompareOptions,
    GraphRequest,
    Options,
    Source,
    request_model,
)
from normserve.errors import Invalid
from normserve.graph.dot import to_dot
from normserve.operators import OPERATORS
from normserve.runtime.plan import Plan

routes = Routes()

_FILE = {"type": "string", "format": "binary"}
_MAX_PAGE = 1000
PLAN_ID = parameter("id", "path", "The plan's id.", {"type": "string"}, examples.PLAN)
RUN_PARAMETERS = [
    parameter("device", "query", "In place of the plan's device.", {"type": "string", "pattern": DEVICE_PATTERN}),
    parameter("verify", "query", "Check the result against the float64 definition.", {"type": "boolean"}),
]
_RAN = {
    200: (
        "The outputs, in the request's format unless Accept names another. "
        "The headers Normserve-Device, Normserve-Plan-Digest and Server-Timing tell of the run.",
        json_content(messages.Outputs) | {NPY: {"schema": _FILE}, SAFETENSORS: {"schema": _FILE}},
    )
}


def _body(model: type[BaseModel], example: object, files: list[str]) -> dict[str, Any]:
    fields = {"request": {"type": "string", "description": "The JSON object."}} | dict.fromkeys(files, _FILE)
    form = {"type": "object", "required": ["request"], "properties": fields}
    return json_content(model, example) | {MULTIPART: {"schema": form}}


def _add_lifecycle(
    kind: lifecycle.Kind, base: str, tag: str, model: type[BaseModel], plan: object, run: object
) -> None:
    files = [slot.name for slot in kind.slots] if kind else []
    about = getdoc(kind) if kind else "A graph runs on one device, with one upload and one download."
    add = partial(routes.add, "POST", tag=tag, description=about)
    add(
        f"{base}/validate",
        summary="List every broken rule",
        body=_body(model, plan, files),
        replies={200: ("The verdict, valid or not.", json_content(messages.Verdict))},
    )(partial(lifecycle.validate, kind))
    add(
        f"{base}/configure",
        summary="Bind the tensors that have data, compile, and store a plan",
        body=_body(model, plan, files),
        replies={
            200: ("The plan existed, or was replaced.", json_content(messages.Plan)),
            201: ("A new plan.", json_content(messages.Plan)),
        },
    )(partial(lifecycle.configure, kind))
    add(
        f"{base}/run",
        summary="Validate, configure and run in one call",
        body=_body(model, run, files),
        parameters=RUN_PARAMETERS,
        replies=_RAN,
    )(partial(lifecycle.run_once, kind))


for _kind in OPERATORS.values():
    _base = f"/v1/operators/{_kind.operator}"
    _add_lifecycle(
        _kind, _base, _kind.operator, request_model(_kind, Options), examples.configuration(_kind), _kind.example
    )
    routes.add(
        "POST",
        f"{_base}/compare",
        _kind.operator,
        "Grade a result of your own",
        description="A one-call run whose outputs carry data. Hints name the usual mistakes that would explain it.",
        body=_body(
            request_model(_kind, CompareOptions),
            examples.comparison(_kind),
            [*(slot.name for slot in _kind.slots), *_kind.results],
        ),
        replies={200: ("The grade.", json_content(messages.Comparison))},
    )(partial(lifecycle.compare, _kind))
_add_lifecycle(None, "/v1/graphs", "graphs", GraphRequest, examples.GRAPH, examples.GRAPH_RUN)


@routes.add(
    "POST",
    "/v1/plans/{id}/run",
    "plans",
    "Run a plan",
    parameters=[PLAN_ID, *RUN_PARAMETERS],
    body={
        JSON: {"schema": {"type": "object", "additionalProperties": ref(Source)}, "example": {"input": examples.INPUT}},
        NPY: {"schema": _FILE},
        SAFETENSORS: {"schema": _FILE},
    },
    replies=_RAN,
    direct=True,
)
async def run_plan(call: Call) -> Reply:
    """The body holds the tensors that the plan left open: by name, or the only one as an npy file."""
    options, media_type = running.run_options(call), request_format(call, NPY, SAFETENSORS, MULTIPART)
    plan = await call.service.registry.get(call.parameter("id"))
    return await lifecycle.run_plan(call, plan, await read_inputs(call, plan, media_type), media_type, options)


@routes.add(
    "GET",
    "/v1/plans",
    "plans",
    "List the plans",
    parameters=[
        parameter(
            "limit",
            "query",
            "The page's size.",
            {"type": "integer", "minimum": 1, "maximum": _MAX_PAGE, "default": 100},
        ),
        parameter("after", "query", "The last page's next.", {"type": "string"}),
    ],
    replies={200: ("A page, in the order of the ids.", json_content(messages.Plans))},
)
async def list_plans(call: Call) -> Reply:
    query, registry = call.query("limit", "after"), call.service.registry
    text = query.get("limit", "100")
    if not (text.isascii() and text.isdigit() and len(text) < 10 and 1 <= (limit := int(text)) <= _MAX_PAGE):
        raise Invalid.at("limit", "out_of_range", f"limit must be a whole number from 1 to {_MAX_PAGE}")
    names = [name for name in await registry.names() if name > query.get("after", "")]
    items, damaged = await registry.page(names[:limit], Plan.describe)
    return json_reply({"items": items, "next": names[limit - 1] if len(names) > limit else None, "damaged": damaged})


@routes.add(
    "GET",
    "/v1/plans/{id}",
    "plans",
    "Show a plan",
    parameters=[PLAN_ID],
    replies={200: ("The plan.", json_content(messages.Plan))},
)
async def show_plan(call: Call) -> Reply:
    name = call.parameter("id")
    return await lifecycle.describe(call, await call.service.registry.get(name), name)


@routes.add(
    "GET",
    "/v1/plans/{id}/graph",
    "plans",
    "Draw a plan",
    parameters=[PLAN_ID],
    replies={200: ("The graph after its passes, for Graphviz.", {"text/vnd.graphviz": {"schema": {"type": "string"}}})},
)
async def draw_plan(call: Call) -> Reply:
    plan = await call.service.registry.get(name := call.parameter("id"))
    dot = await call.compute(lambda: to_dot(plan.optimized, name), plan.weight)
    return Reply([dot.encode()], "text/vnd.graphviz; charset=utf-8")


@routes.add(
    "DELETE", "/v1/plans/{id}", "plans", "Delete a plan", parameters=[PLAN_ID], replies={204: ("Deleted.", None)}
)
async def delete_plan(call: Call) -> Reply:
    await call.service.registry.delete(call.parameter("id"))
    return Reply([], None, 204)


@routes.add(
    "GET", "/v1/operators", "service", "List the operators", replies={200: ("All.", json_content(messages.Operators))}
)
async def list_operators(call: Call) -> Reply:
    items = [
        {
            "name": name,
            "description": getdoc(kind),
            "tensors": [{"name": slot.name, "optional": slot.optional} for slot in kind.slots],
            "attributes": [
                {"name": key, "optional": not info.is_required()} for key, info in kind.model_fields.items()
            ],
            "outputs": kind.results,
        }
        for name, kind in OPERATORS.items()
    ]
    return json_reply({"items": items, "next": None})


@routes.add(
    "GET", "/v1/devices", "service", "List the devices", replies={200: ("All.", json_content(messages.Devices))}
)
async def list_devices(call: Call) -> Reply:
    pool = call.service.pool
    await pool.settled()
    return json_reply({"items": [device.describe() for device in pool.devices], "next": None, "absent": pool.absent})


@routes.add(
    "GET", "/v1/info", "service", "Show the version and limits", replies={200: ("Both.", json_content(messages.Info))}
)
async def show_info(call: Call) -> Reply:
    settings = call.service.settings
    about = {"name": "normserve", "version": VERSION, "read_only": settings.read_only, "threads": settings.threads}
    return json_reply(about | {"limits": settings.limits()})
