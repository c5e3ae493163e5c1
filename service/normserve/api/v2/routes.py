"""The routes of /v2."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from inspect import getdoc
from typing import Any

import numpy as np

from normserve.api import examples
from normserve.api.http.body import read_body
from normserve.api.http.json_bodies import parse_json
from normserve.api.http.media_types import BINARY, JSON
from normserve.api.http.replies import Reply, json_reply
from normserve.api.http.request import HttpRequest
from normserve.api.http.routing import FILE, Routes, json_content, parameter, ref
from normserve.api.runs import RUN_PARAMETERS
from normserve.api.shared_memory import RegionStatus, Registration
from normserve.api.v1.plans import PLAN_ID
from normserve.api.v2 import messages
from normserve.api.v2.infer import VERSION, infer
from normserve.api.v2.inputs import HEADER
from normserve.engine.requests.schema import parse
from normserve.engine.settings import VERSION as RELEASE
from normserve.errors import NotFound, quoted
from normserve.runtime.plan import Plan
from normserve.tensors import Descriptor

routes = Routes()
shared_memory_routes = Routes()
"""They are in the docs only where they are on."""

ModelHandler = Callable[[HttpRequest, str, Plan], Awaitable[Reply]]

_TAG = "open inference protocol"
_SMALL_BODY = 2**14
_FILE = {BINARY: {"schema": FILE}}
_HEALTH = json_content(messages.ServerHealth)
_EXAMPLE = {
    "inputs": [
        {
            "name": "input",
            "shape": list(np.shape(examples.INPUT)),
            "datatype": "FP32",
            "data": np.ravel(examples.INPUT).tolist(),
        }
    ]
}


def _list_of(model: type) -> dict[str, Any]:
    return {JSON: {"schema": {"type": "array", "items": ref(model)}}}


@routes.add("GET", "/v2", _TAG, "Describe the server", replies={200: ("It.", json_content(messages.ServerMetadata))})
async def server_metadata(request: HttpRequest) -> Reply:
    shared = ["system_shared_memory"] if request.service.settings.shared_memory else []
    extensions = ["binary_tensor_data", "model_configuration", *shared]
    return json_reply(messages.ServerMetadata(name="normserve", version=RELEASE, extensions=extensions))


@routes.add("GET", "/v2/health/live", _TAG, "Is the process alive?", replies={200: ("It is.", _HEALTH)})
async def live(request: HttpRequest) -> Reply:
    return json_reply(messages.ServerHealth(live=True, ready=request.service.ready))


@routes.add(
    "GET", "/v2/health/ready", _TAG, "Should it get traffic?", replies={200: ("Yes.", _HEALTH), 503: ("No.", _HEALTH)}
)
async def ready(request: HttpRequest) -> Reply:
    is_ready = request.service.ready
    return json_reply(messages.ServerHealth(live=True, ready=is_ready), 200 if is_ready else 503)


def _model_route(
    method: str, suffix: str, summary: str, parameters: Sequence[dict[str, Any]] = (), **about: Any
) -> Callable[[ModelHandler], None]:
    """Each route of a model is served with and without its version."""

    def register(handler: ModelHandler) -> None:
        async def find(request: HttpRequest) -> Reply:
            plan = await request.engine.registry.get(name := request.parameter("id"))
            if (version := request.scope["path_params"].get("version", VERSION)) != VERSION:
                raise NotFound(f"The plan '{name}' has no version {quoted(version)}; its only one is {VERSION}")
            return await handler(request, name, plan)

        version = parameter("version", "path", "A plan has one.", {"type": "string", "enum": [VERSION]}, VERSION)
        for path, own in (("/v2/models/{id}", [PLAN_ID]), ("/v2/models/{id}/versions/{version}", [PLAN_ID, version])):
            routes.add(
                method,
                path + suffix,
                _TAG,
                summary,
                parameters=[*own, *parameters],
                description=getdoc(handler),
                **about,
            )(find)

    return register


@_model_route(
    "POST",
    "/infer",
    "Run a plan",
    [
        parameter(
            HEADER,
            "header",
            "The JSON's length, if binary tensors follow it. 0: the body is the only input's bytes.",
            {"type": "integer", "minimum": 0},
        ),
        *RUN_PARAMETERS,
    ],
    body=json_content(messages.InferRequest, _EXAMPLE) | _FILE,
    replies={
        200: (f"The outputs; binary ones follow {HEADER} bytes of JSON.", json_content(messages.InferResponse) | _FILE)
    },
    direct=True,
)
async def run_model(request: HttpRequest, name: str, plan: Plan) -> Reply:
    """The inputs are the tensors that the plan left open."""
    return await infer(request, name, plan)


@_model_route("GET", "", "Describe a plan", replies={200: ("Its tensors.", json_content(messages.ModelMetadata))})
async def model_metadata(request: HttpRequest, name: str, plan: Plan) -> Reply:
    def describe(tensors: Mapping[str, Descriptor]) -> list[messages.TensorMetadata]:
        return [
            {"name": key, "datatype": messages.Datatype(t.dtype.v2), "shape": t.shape} for key, t in tensors.items()
        ]

    inputs, outputs = describe(plan.graph.inputs), describe(plan.graph.output_descriptors)
    return json_reply(
        messages.ModelMetadata(name=name, versions=[VERSION], platform="normserve", inputs=inputs, outputs=outputs)
    )


@_model_route(
    "GET",
    "/ready",
    "Can a plan be run?",
    replies={200: ("Yes.", json_content(messages.ModelReady)), 503: ("No.", json_content(messages.ModelReady))},
)
async def model_ready(request: HttpRequest, name: str, plan: Plan) -> Reply:
    """It can if a device that its `device` names is up, and supports its dtypes."""
    is_ready = request.engine.pool.why_unavailable(plan.device, plan) is None
    return json_reply(messages.ModelReady(name=name, ready=is_ready), 200 if is_ready else 503)


@_model_route(
    "GET",
    "/config",
    "Describe a plan as Triton does",
    replies={200: ("Its tensors.", json_content(messages.ModelConfig))},
)
async def model_config(request: HttpRequest, name: str, plan: Plan) -> Reply:
    def describe(tensors: Mapping[str, Descriptor]) -> list[messages.TensorConfig]:
        return [{"name": key, "data_type": f"TYPE_{t.dtype.v2}", "dims": t.shape} for key, t in tensors.items()]

    inputs, outputs = describe(plan.graph.inputs), describe(plan.graph.output_descriptors)
    return json_reply(messages.ModelConfig(name=name, max_batch_size=0, input=inputs, output=outputs))


@routes.add(
    "POST", "/v2/repository/index", _TAG, "List the plans", replies={200: ("All.", _list_of(messages.IndexEntry))}
)
async def repository_index(request: HttpRequest) -> Reply:
    """With the body {"ready": true}, only the plans that can be run."""
    body = await read_body(request, _SMALL_BODY)
    only_ready = body.size and parse(messages.IndexRequest, parse_json(request, body)).ready
    entries: list[messages.IndexEntry] = [
        {"name": name, "version": VERSION, "state": "UNAVAILABLE" if reason else "READY", "reason": reason or ""}
        for name, reason in (await request.engine.plan_obstacles()).items()
        if not (reason and only_ready)
    ]
    return json_reply(entries)


_ALL = "/v2/systemsharedmemory"
_ONE = _ALL + "/region/{region}"
_REGION = [parameter("region", "path", "A name of your choice.", {"type": "string"}, "tensors")]
_STATUS = {200: ("As they were registered.", _list_of(RegionStatus))}
_DONE = {200: ("Done.", {JSON: {"schema": {"type": "object"}}})}


@shared_memory_routes.add(
    "POST",
    f"{_ONE}/register",
    _TAG,
    "Register a region of shared memory",
    parameters=_REGION,
    body=json_content(Registration, {"key": "/tensors", "offset": 0, "byte_size": 24}),
    replies=_DONE,
)
async def register_region(request: HttpRequest) -> Reply:
    """The object must exist on the server's machine. A region belongs to this replica."""
    body = parse_json(request, await read_body(request, _SMALL_BODY))
    await request.service.register_region(request.parameter("region"), parse(Registration, body))
    return json_reply({})


@shared_memory_routes.add("POST", f"{_ONE}/unregister", _TAG, "Drop a region", parameters=_REGION, replies=_DONE)
async def unregister_region(request: HttpRequest) -> Reply:
    """Requests under way finish with it. An unknown name is no error."""
    await request.service.unregister_region(request.parameter("region"))
    return json_reply({})


@shared_memory_routes.add("POST", f"{_ALL}/unregister", _TAG, "Drop all regions", replies=_DONE)
async def unregister_regions(request: HttpRequest) -> Reply:
    await request.service.unregister_region(None)
    return json_reply({})


@shared_memory_routes.add("GET", f"{_ONE}/status", _TAG, "Show a region", parameters=_REGION, replies=_STATUS)
async def region_status(request: HttpRequest) -> Reply:
    return json_reply([request.service.regions.get(request.parameter("region")).status()])


@shared_memory_routes.add("GET", f"{_ALL}/status", _TAG, "List the regions", replies=_STATUS)
async def regions_status(request: HttpRequest) -> Reply:
    return json_reply([region.status() for region in request.service.regions.registered.values()])
