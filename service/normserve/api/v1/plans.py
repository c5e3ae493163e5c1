"""The routes of stored plans: run, list, show, draw and delete."""

from normserve import messages
from normserve.api import examples, runs
from normserve.api.http.media_types import BINARY, JSON, MULTIPART, NPY, SAFETENSORS
from normserve.api.http.replies import Reply, json_reply
from normserve.api.http.request import HttpRequest
from normserve.api.http.routing import FILE, Routes, json_content, parameter, ref
from normserve.api.v1.decoding import read_inputs, request_format
from normserve.api.v1.encoding import RUN_REPLIES, run_and_reply
from normserve.engine.lifecycle import MAX_PAGE
from normserve.engine.requests.schema import Source
from normserve.errors import Invalid
from normserve.graph.dot import to_dot

routes = Routes()

PLAN_ID = parameter("id", "path", "The plan's id.", {"type": "string"}, examples.PLAN)
_SHAPE = parameter(
    "shape",
    "query",
    "The shape of a body of bare bytes, as in 2,3,4. It is needed only if the plan's input has several open extents.",
    {"type": "string"},
)


@routes.add(
    "POST",
    "/v1/plans/{id}/run",
    "plans",
    "Run a plan",
    parameters=[PLAN_ID, *runs.RUN_PARAMETERS, _SHAPE],
    body={
        JSON: {"schema": {"type": "object", "additionalProperties": ref(Source)}, "example": {"input": examples.INPUT}},
        NPY: {"schema": FILE},
        SAFETENSORS: {"schema": FILE},
        BINARY: {"schema": FILE},
    },
    replies=RUN_REPLIES,
    direct=True,
)
async def run_plan(request: HttpRequest) -> Reply:
    """The body holds the plan's inputs, which are the tensors that were configured without data.

    Send them by name. If the plan has one input, the body may be an npy file, or its bare little-endian bytes.
    """
    options = runs.run_options(request, "shape")
    media_type = request_format(request, NPY, SAFETENSORS, MULTIPART, BINARY)
    plan = await request.engine.registry.get(request.parameter("id"))
    return await run_and_reply(request, plan, await read_inputs(request, plan, media_type), media_type, options)


@routes.add(
    "GET",
    "/v1/plans",
    "plans",
    "List the plans",
    parameters=[
        parameter(
            "limit",
            "query",
            "The most plans to list.",
            {"type": "integer", "minimum": 1, "maximum": MAX_PAGE, "default": 100},
        ),
        parameter("after", "query", "The value of `next` in the previous page.", {"type": "string"}),
    ],
    replies={200: ("One page of plans, sorted by id.", json_content(messages.Plans))},
)
async def list_plans(request: HttpRequest) -> Reply:
    query = request.query("limit", "after")
    text = query.get("limit", "100")
    if not (text.isascii() and text.isdigit() and len(text) < 10 and 1 <= (limit := int(text)) <= MAX_PAGE):
        raise Invalid.at("limit", "out_of_range", f"limit must be a whole number from 1 to {MAX_PAGE}")
    return json_reply(await request.engine.list_plans(limit, query.get("after", "")))


@routes.add(
    "GET",
    "/v1/plans/{id}",
    "plans",
    "Show a plan",
    parameters=[PLAN_ID],
    replies={200: ("The plan.", json_content(messages.PlanJson))},
)
async def show_plan(request: HttpRequest) -> Reply:
    engine, name = request.engine, request.parameter("id")
    return json_reply(await engine.describe(request.context, await engine.registry.get(name), name))


@routes.add(
    "GET",
    "/v1/plans/{id}/graph",
    "plans",
    "Draw a plan",
    parameters=[PLAN_ID],
    replies={
        200: ("The optimized graph, in Graphviz's DOT format.", {"text/vnd.graphviz": {"schema": {"type": "string"}}})
    },
)
async def draw_plan(request: HttpRequest) -> Reply:
    plan = await request.engine.registry.get(name := request.parameter("id"))
    dot = await request.engine.threads.compute(request.context, lambda: to_dot(plan.optimized, name), plan.host_cost)
    return Reply([dot.encode()], "text/vnd.graphviz; charset=utf-8")


@routes.add(
    "DELETE",
    "/v1/plans/{id}",
    "plans",
    "Delete a plan",
    parameters=[PLAN_ID],
    replies={204: ("The plan was deleted.", None)},
)
async def delete_plan(request: HttpRequest) -> Reply:
    await request.engine.registry.delete(request.parameter("id"))
    return Reply([], None, 204)
