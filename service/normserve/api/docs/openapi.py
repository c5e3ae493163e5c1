"""The OpenAPI document."""

from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic.json_schema import models_json_schema

from normserve.api import examples
from normserve.api.http.access import needs_key
from normserve.api.http.media_types import JSON, PROBLEM
from normserve.api.http.routing import MODELS, ref
from normserve.api.v1 import messages
from normserve.engine.lifecycle import VERSION
from normserve.engine.requests.schema import NodeOptions, request_model
from normserve.operators import OPERATORS

_ABOUT = f"""Normalization layers of neural networks, on CPU, OpenCL and GLES devices.

**validate** lists every broken rule, **configure** stores a plan, and a plan is **run** on the tensors that it left
open. An operator's own **run** does all three in one call. Press Execute on any route to try it: this page
configures the plan `{examples.PLAN}` when an example needs it."""

_PROTOCOL_ERROR = {"type": "object", "required": ["error"], "properties": {"error": {"type": "string"}}}


def build(app: FastAPI, *, keys: bool) -> dict[str, Any]:
    document = get_openapi(title="normserve", version=VERSION, description=_ABOUT, routes=app.routes)
    for path, operations in document["paths"].items():
        error = (
            {JSON: {"schema": _PROTOCOL_ERROR}}
            if path.startswith("/v2")
            else {PROBLEM: {"schema": ref(messages.Error)}}
        )
        for operation in operations.values():
            operation["responses"].pop("422", None)
            operation["responses"]["default"] = {"description": "An error, with what to change.", "content": error}
            if keys and needs_key(path):
                operation["security"] = [{"key": []}]

    nodes = [ref(request_model(kind, NodeOptions)) for kind in OPERATORS.values()]
    models: Any = [(model, "validation") for model in MODELS.values()]
    schemas = models_json_schema(models, ref_template="#/components/schemas/{model}")[1]["$defs"]
    schemas["GraphRequest"]["properties"]["nodes"]["items"] = {"oneOf": nodes}
    components = document.setdefault("components", {})
    components["schemas"] = components.get("schemas", {}) | schemas
    if keys:
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    return document
