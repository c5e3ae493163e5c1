"""The route that stores a model's norms as plans."""

from functools import partial

from normserve import messages
from normserve.api.http.media_types import JSON, MULTIPART
from normserve.api.http.replies import Reply, json_reply
from normserve.api.http.request import HttpRequest
from normserve.api.http.routing import Routes, json_content
from normserve.api.v1.models.form import form_schema
from normserve.api.v1.models.runner import require_form, run_job
from normserve.engine.model_plans import propose_model, store_model
from normserve.models.plans.job import CONFIGURE, ModelNorms

_DATA = {"shape": [-1, -1, 384], "dtype": "float32", "layout": "NCHW"}
_EXAMPLE = {
    "plans": [
        {
            "id": "minilm.embeddings.LayerNorm",
            "digest": "eb6409e1379d461190f875d73107c7e2cf5f0522516dfdb520325f9d9e3b2566",
            "operator": "layer_normalization",
            "attributes": {"activation": None, "epsilon": 1e-12, "axis": -1},
            "inputs": {"input": _DATA},
            "constants": {name: _DATA | {"shape": [384]} for name in ("gamma", "beta")},
            "outputs": {"output": _DATA},
            "device": "auto",
            "norm": "embeddings/LayerNorm",
            "model_tensors": {"input": "/embeddings/Add_1_output_0", "output": "/embeddings/LayerNorm/Add_1_output_0"},
        }
    ],
    "skipped": [],
}


def add_configure(routes: Routes) -> None:
    model = "An ONNX model in one file, or an image model's preprocessor_config.json."
    routes.add(
        "POST",
        "/v1/models/configure",
        "models",
        "Store a plan for each norm of a model",
        body={MULTIPART: form_schema(CONFIGURE.options, model)},
        replies={
            200: ("No id was new.", json_content(messages.ModelPlans, _EXAMPLE)),
            201: ("The plans, and the norms that have none.", json_content(messages.ModelPlans, _EXAMPLE)),
        },
    )(configure_model)


async def configure_model(request: HttpRequest) -> Reply:
    """Each plan has its norm's weights, epsilon and axes, and an open batch. It is checked against ONNX Runtime
    running the model's own nodes. If one of the ids holds another plan, nothing is stored.
    """
    engine, context = request.engine, request.context
    require_form(request)
    engine.registry.check_writable()
    norms = (await run_job(request, CONFIGURE, JSON))[0]
    assert isinstance(norms, ModelNorms)
    model = await engine.threads.run_on(
        engine.threads.heavy, context, partial(propose_model, engine, context, norms), 0
    )
    reply, created = await store_model(engine, context, model)
    return json_reply(reply, 201 if created else 200)
