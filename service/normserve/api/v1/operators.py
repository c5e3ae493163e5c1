"""The validate, configure, run and compare routes, which are generated from each operator's declaration.

Graphs have the first three too. In this module, `kind` is an operator's class, or None for a graph.
"""

import json
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any

from pydantic import BaseModel

from normserve import messages
from normserve.api import examples, runs
from normserve.api.http.media_types import JSON, MULTIPART
from normserve.api.http.replies import Reply, json_reply
from normserve.api.http.request import HttpRequest
from normserve.api.http.routing import FILE, Routes, json_content
from normserve.api.v1.decoding import read_fields, request_format
from normserve.api.v1.encoding import RUN_REPLIES, run_and_reply
from normserve.engine.planning import OperatorOrGraph, Proposal
from normserve.engine.requests.schema import CompareOptions, GraphRequest, RequestOptions, request_model
from normserve.operators import OPERATORS
from normserve.operators.base import Operator

Json = dict[str, Any]

routes = Routes()


def _effort(kind: OperatorOrGraph) -> int:
    """The `effort` for `read_fields`. A graph costs more to process than a single operator does.

    A graph has a node in about every hundred bytes of JSON, and each node is checked, optimized and perhaps evaluated.
    """
    return 1 if kind else 8


async def _read_proposal(kind: OperatorOrGraph, request: HttpRequest) -> Proposal:
    return await read_fields(request, partial(request.engine.planner.propose, request.context, kind), _effort(kind))


async def validate(kind: OperatorOrGraph, request: HttpRequest) -> Reply:
    request.query()
    return json_reply(await request.engine.validate(request.context, await _read_proposal(kind, request)))


async def configure(kind: OperatorOrGraph, request: HttpRequest) -> Reply:
    request.query()
    request.engine.registry.check_writable()
    plan, created = await request.engine.configure(request.context, await _read_proposal(kind, request))
    return json_reply(plan, 201, {"location": f"/v1/plans/{plan['id']}"}) if created else json_reply(plan)


async def run_once(kind: OperatorOrGraph, request: HttpRequest) -> Reply:
    options, parse = runs.run_options(request), partial(request.engine.planner.plan_one_run, request.context, kind)
    plan, inputs = await read_fields(request, parse, _effort(kind))
    return await run_and_reply(request, plan, inputs, request_format(request, MULTIPART), options)


async def compare(kind: type[Operator], request: HttpRequest) -> Reply:
    request.query()
    parsed = await read_fields(request, partial(request.engine.planner.parse_comparison, request.context, kind))
    return json_reply(await request.engine.compare(request.context, parsed))


def _body(model: type[BaseModel], example: Json, files: Mapping[str, str], uploaded: Collection[str]) -> Json:
    """The OpenAPI content of a request body, which is either JSON or a multipart form.

    `files` maps the form's file fields to their descriptions. The form's example leaves out the data of the tensors in
    `uploaded`, which the user is meant to attach as files.
    """
    in_form = {name: value for name, value in example.items() if name not in uploaded}
    in_form |= {name: {"layout": example[name]["layout"]} for name in uploaded if "layout" in example.get(name, ())}
    request = {
        "type": "string",
        "contentMediaType": JSON,
        "description": "The JSON object, without the data that comes in files. A file has no layout or quantization: "
        'give those here, as in `"input": {"layout": "NHWC"}`.',
        "examples": [json.dumps(in_form)],
    }
    fields = {name: FILE | {"description": f"{text} A .npy file.".strip()} for name, text in files.items()}
    form = {"type": "object", "required": ["request"], "properties": {"request": request, **fields}}
    form["additionalProperties"] = FILE | {
        "description": "A safetensors, npz or npy file from which the request takes tensors, as in "
        '`"gamma": {"file": "model.safetensors", "key": "norm.weight"}`. The docs page names the part after its file.'
    }
    return json_content(model, example) | {MULTIPART: {"schema": form}}


def _add_lifecycle(kind: OperatorOrGraph, base: str, tag: str, model: type[BaseModel], plan: Json, run: Json) -> None:
    """Add validate, configure and run under the path `base`. `plan` and `run` are their example bodies."""
    if kind:
        files, data = {slot.name: slot.description for slot in kind.slots}, kind.slots[0].name
    else:
        files, data = dict.fromkeys(run["inputs"], "The example's input. Name each part after its tensor."), "inputs"
    add = partial(routes.add, "POST", tag=tag)
    add(
        f"{base}/validate",
        summary="Validate a request, and list all its problems",
        description="Checks a request without storing or running anything. A tensor needs only its `shape`.",
        body=_body(model, plan, files, ()),
        replies={200: ("The verdict. An invalid request also gets status 200.", json_content(messages.Verdict))},
    )(partial(validate, kind))
    add(
        f"{base}/configure",
        summary="Compile and store a plan that can be run many times",
        description="A tensor with data becomes a constant of the plan. One with only a `shape` comes with each "
        "[run of the plan](#/plans/post_v1_plans_id_run), and a dimension of -1 takes its size from that run. "
        'If `name` holds another plan, the answer is 409, unless you add `"replace": true`.',
        body=_body(model, plan, files, ()),
        replies={
            200: ("The plan existed, or was replaced.", json_content(messages.PlanJson)),
            201: ("A new plan.", json_content(messages.PlanJson)),
        },
    )(partial(configure, kind))
    add(
        f"{base}/run",
        summary="Validate, configure and run in one call",
        description="Every tensor comes with its data, and nothing is stored.",
        body=_body(model, run, files, [data]),
        parameters=runs.RUN_PARAMETERS,
        replies=RUN_REPLIES,
    )(partial(run_once, kind))


def _add_operator(kind: type[Operator]) -> None:
    base, tag = f"/v1/operators/{kind.operator}", kind.operator
    _add_lifecycle(kind, base, tag, request_model(kind, RequestOptions), examples.configuration(kind), kind.example)
    files = {slot.name: slot.description for slot in kind.slots} | dict.fromkeys(kind.results, "Your own result.")
    uploaded = [kind.slots[0].name, *kind.results]
    routes.add(
        "POST",
        f"{base}/compare",
        tag,
        "Grade a result of your own",
        description=f"Send what a run takes, and your own result as `{kind.results[0]}`. It is graded against the "
        "formula in float64, and hints name the usual mistakes that would explain a wrong one.",
        body=_body(request_model(kind, CompareOptions), examples.comparison(kind), files, uploaded),
        replies={200: ("The grade.", json_content(messages.Comparison))},
    )(partial(compare, kind))


for _kind in OPERATORS.values():
    _add_operator(_kind)
_add_lifecycle(None, "/v1/graphs", "graphs", GraphRequest, examples.GRAPH, examples.GRAPH_RUN)
