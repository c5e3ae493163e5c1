"""Declares the routes under /v2: server and model metadata, health, infer, and the shared memory extension."""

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
from normserve.api.v2.infer import MODEL_VERSION, infer
from normserve.api.v2.inputs import JSON_LENGTH_HEADER
from normserve.engine.requests.schema import parse
from normserve.engine.settings import VERSION
from normserve.errors import NotFound, quoted
from normserve.runtime.plan import Plan
from normserve.tensors import Descriptor

routes = Routes()
shared_memory_routes = Routes()
"""These routes appear on the docs page only if the server runs with --shared-memory."""

ModelHandler = Callable[[HttpRequest, str, Plan], Awaitable[Reply]]

_TAG = "open inference protocol"
_MAX_SMALL_BODY_BYTES = 2**14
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


@routes.add(
    "GET",
    "/v2",
    _TAG,
    "Describe the server",
    replies={200: ("The server's version and extensions.", json_content(messages.ServerMetadata))},
)
async def server_metadata(request: HttpRequest) -> Reply:
    shared = ["system_shared_memory"] if request.service.settings.shared_memory else []
    extensions = ["binary_tensor_data", "model_configuration", *shared]
    return json_reply(messages.ServerMetadata(name="normserve", version=VERSION, extensions=extensions))


@routes.add("GET", "/v2/health/live", _TAG, "Is the process alive?", replies={200: ("The process is alive.", _HEALTH)})
async def live(request: HttpRequest) -> Reply:
    return json_reply(messages.ServerHealth(live=True, ready=request.service.ready))


@routes.add(
    "GET",
    "/v2/health/ready",
    _TAG,
    "Is the server ready for traffic?",
    replies={200: ("The server is ready.", _HEALTH), 503: ("It is starting, draining or has no device.", _HEALTH)},
)
async def ready(request: HttpRequest) -> Reply:
    is_ready = request.service.ready
    return json_reply(messages.ServerHealth(live=True, ready=is_ready), 200 if is_ready else 503)


def _model_route(
    method: str, suffix: str, summary: str, parameters: Sequence[dict[str, Any]] = (), **about: Any
) -> Callable[[ModelHandler], None]:
    """Return a decorator that registers a handler under /v2/models/{id}, both with and without a version."""

    def register(handler: ModelHandler) -> None:
        async def find(request: HttpRequest) -> Reply:
            plan = await request.engine.registry.get(name := request.parameter("id"))
            if (version := request.scope["path_params"].get("version", MODEL_VERSION)) != MODEL_VERSION:
                raise NotFound(
                    f"The plan '{name}' has no version {quoted(version)}; its only version is {MODEL_VERSION}"
                )
            return await handler(request, name, plan)

        version = parameter(
            "version", "path", "A plan's only version is 1.", {"type": "string", "enum": [MODEL_VERSION]}, MODEL_VERSION
        )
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
            JSON_LENGTH_HEADER,
            "header",
            "The JSON's length, if binary tensors follow it. With 0, the whole body is the plan's only input.",
            {"type": "integer", "minimum": 0},
        ),
        *RUN_PARAMETERS,
    ],
    body=json_content(messages.InferRequest, _EXAMPLE) | _FILE,
    replies={
        200: (
            f"The outputs. Binary ones follow the JSON, whose length is in {JSON_LENGTH_HEADER}.",
            json_content(messages.InferResponse) | _FILE,
        )
    },
    direct=True,
)
async def run_model(request: HttpRequest, name: str, plan: Plan) -> Reply:
    """The inputs are the plan's tensors that were configured without data."""
    return await infer(request, name, plan)


@_model_route(
    "GET",
    "",
    "Describe a plan",
    replies={200: ("The plan's inputs and outputs.", json_content(messages.ModelMetadata))},
)
async def model_metadata(request: HttpRequest, name: str, plan: Plan) -> Reply:
    def describe(tensors: Mapping[str, Descriptor]) -> list[messages.TensorMetadata]:
        return [
            {"name": key, "datatype": messages.Datatype(t.dtype.v2), "shape": t.shape} for key, t in tensors.items()
        ]

    inputs, outputs = describe(plan.graph.inputs), describe(plan.graph.output_descriptors)
    return json_reply(
        messages.ModelMetadata(
            name=name, versions=[MODEL_VERSION], platform="normserve", inputs=inputs, outputs=outputs
        )
    )


@_model_route(
    "GET",
    "/ready",
    "Can a plan be run?",
    replies={
        200: ("The plan can be run.", json_content(messages.ModelReady)),
        503: ("No device can run the plan now.", json_content(messages.ModelReady)),
    },
)
async def model_ready(request: HttpRequest, name: str, plan: Plan) -> Reply:
    """A plan can be run if its `device` setting matches a device that is up and supports the plan's dtypes."""
    is_ready = request.engine.pool.why_unavailable(plan.device, plan) is None
    return json_reply(messages.ModelReady(name=name, ready=is_ready), 200 if is_ready else 503)


@_model_route(
    "GET",
    "/config",
    "Describe a plan as Triton does",
    replies={200: ("The plan's inputs and outputs.", json_content(messages.ModelConfig))},
)
async def model_config(request: HttpRequest, name: str, plan: Plan) -> Reply:
    def describe(tensors: Mapping[str, Descriptor]) -> list[messages.TensorConfig]:
        return [{"name": key, "data_type": f"TYPE_{t.dtype.v2}", "dims": t.shape} for key, t in tensors.items()]

    inputs, outputs = describe(plan.graph.inputs), describe(plan.graph.output_descriptors)
    return json_reply(messages.ModelConfig(name=name, max_batch_size=0, input=inputs, output=outputs))


@routes.add(
    "POST",
    "/v2/repository/index",
    _TAG,
    "List the plans",
    replies={200: ("The plans and their states.", _list_of(messages.IndexEntry))},
)
async def repository_index(request: HttpRequest) -> Reply:
    """Lists all plans. With the body {"ready": true}, it lists only those that can be run."""
    body = await read_body(request, _MAX_SMALL_BODY_BYTES)
    only_ready = body.size and parse(messages.IndexRequest, parse_json(request, body)).ready
    entries: list[messages.IndexEntry] = [
        {"name": name, "version": MODEL_VERSION, "state": "UNAVAILABLE" if reason else "READY", "reason": reason or ""}
        for name, reason in (await request.engine.plan_obstacles()).items()
        if not (reason and only_ready)
    ]
    return json_reply(entries)


_SHARED_MEMORY_PATH = "/v2/systemsharedmemory"
_REGION_PATH = _SHARED_MEMORY_PATH + "/region/{region}"
_REGION_PARAMETERS = [parameter("region", "path", "A name of your choice.", {"type": "string"}, "tensors")]
_STATUS_REPLY = {200: ("The regions, as they were registered.", _list_of(RegionStatus))}
_EMPTY_REPLY = {200: ("Done.", {JSON: {"schema": {"type": "object"}}})}


@shared_memory_routes.add(
    "POST",
    f"{_REGION_PATH}/register",
    _TAG,
    "Register a region of shared memory",
    parameters=_REGION_PARAMETERS,
    body=json_content(Registration, {"key": "/tensors", "offset": 0, "byte_size": 24}),
    replies=_EMPTY_REPLY,
)
async def register_region(request: HttpRequest) -> Reply:
    """The shared memory object must exist on the server's machine. Only this replica will know the region."""
    body = parse_json(request, await read_body(request, _MAX_SMALL_BODY_BYTES))
    await request.service.register_region(request.parameter("region"), parse(Registration, body))
    return json_reply({})


@shared_memory_routes.add(
    "POST",
    f"{_REGION_PATH}/unregister",
    _TAG,
    "Unregister a region",
    parameters=_REGION_PARAMETERS,
    replies=_EMPTY_REPLY,
)
async def unregister_region(request: HttpRequest) -> Reply:
    """Requests that already use the region can finish. An unknown name is not an error."""
    await request.service.unregister_region(request.parameter("region"))
    return json_reply({})


@shared_memory_routes.add(
    "POST", f"{_SHARED_MEMORY_PATH}/unregister", _TAG, "Unregister all regions", replies=_EMPTY_REPLY
)
async def unregister_regions(request: HttpRequest) -> Reply:
    await request.service.unregister_region(None)
    return json_reply({})


@shared_memory_routes.add(
    "GET", f"{_REGION_PATH}/status", _TAG, "Show a region", parameters=_REGION_PARAMETERS, replies=_STATUS_REPLY
)
async def region_status(request: HttpRequest) -> Reply:
    return json_reply([request.service.regions.get(request.parameter("region")).status()])


@shared_memory_routes.add("GET", f"{_SHARED_MEMORY_PATH}/status", _TAG, "List the regions", replies=_STATUS_REPLY)
async def regions_status(request: HttpRequest) -> Reply:
    return json_reply([region.status() for region in request.service.regions.registered.values()])
