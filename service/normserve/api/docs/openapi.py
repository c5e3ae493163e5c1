"""The OpenAPI document: what the routes declare, with the text, schemas and example replies around it."""

from collections.abc import Iterator
from importlib.resources import files
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel, ConfigDict, TypeAdapter

from normserve import messages
from normserve.api.docs import operator_text, reply_examples
from normserve.api.http.access import needs_key
from normserve.api.http.media_types import JSON, PROBLEM
from normserve.api.http.routing import FILE, MODELS, ref
from normserve.engine.requests.schema import NodeOptions, request_model
from normserve.engine.settings import VERSION
from normserve.models.job import JobReport
from normserve.operators import OPERATORS

Json = dict[str, Any]

_SCHEMAS = "#/components/schemas/"


def _introduction() -> str:
    text = files(__package__).joinpath("introduction.md").read_text("utf-8")
    return text.replace("{operators}", ", ".join(f"[{name}](#/{name})" for name in OPERATORS))


def _sections() -> list[Json]:
    """The page's sections, in its order."""
    sections = {
        "models": "Whole model files: ONNX models and safetensors checkpoints.",
        **{name: operator_text.summary(kind) for name, kind in OPERATORS.items()},
        "graphs": "Several operators in one plan, on one device, with one upload and one download.",
        "plans": "What configure has stored. A plan is run on the tensors that it left open.",
        "service": "This server's operators, devices, limits and health.",
        "open inference protocol": "The same plans, for Triton's and KServe's clients.",
    }
    return [{"name": name, "description": text} for name, text in sections.items()]


def _objects(value: object) -> Iterator[Json]:
    """Every JSON object within a value."""
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _objects(item)


def _adapter(model: Any) -> TypeAdapter:
    if issubclass(model, BaseModel):
        return TypeAdapter(model)
    # A TypedDict takes its configuration from the type around it, here a list.
    return TypeAdapter(list[model], config=ConfigDict(use_attribute_docstrings=True))


def _schemas() -> Json:
    nodes = [ref(request_model(kind, NodeOptions)) for kind in OPERATORS.values()]
    # A report's computed fields are only in the schema of what it writes.
    modes = {name: "serialization" if issubclass(model, JobReport) else "validation" for name, model in MODELS.items()}
    adapters: Any = [(name, modes[name], _adapter(model)) for name, model in MODELS.items()]
    schemas = TypeAdapter.json_schemas(adapters, ref_template=_SCHEMAS + "{model}")[1]["$defs"]
    schemas["GraphRequest"]["properties"]["nodes"]["items"] = {"oneOf": nodes}
    schemas["Descriptor"]["properties"] |= {
        "dtype": {"$ref": _SCHEMAS + "DType"},
        "layout": {"$ref": _SCHEMAS + "Layout"},
    }
    for schema in _objects(schemas):
        # Every whole number has these bounds, which say nothing about the field and hide its real range.
        for bound in ("exclusiveMinimum", "exclusiveMaximum"):
            if schema.get(bound) in (-(2**53), 2**53):
                del schema[bound]
    return schemas


def _complete(path: str, operation: Json, *, keys: bool) -> None:
    error = (
        {JSON: {"schema": ref(messages.ProtocolError)}}
        if path.startswith("/v2")
        else {PROBLEM: {"schema": ref(messages.Error)}}
    )
    operation["responses"].pop("422", None)
    operation["responses"]["default"] = {"description": "An error, with what to change.", "content": error}
    if keys and needs_key(path):
        operation["security"] = [{"key": []}]
    kind = OPERATORS.get(operation["tags"][0])
    if kind and JSON in operation.get("requestBody", {}).get("content", {}):
        operation["description"] += "\n\n" + operator_text.reference(kind)


def _add_example(reply: Json, example: object) -> None:
    for content in reply.get("content", {}).values():
        if example is not None and content.get("schema", FILE).get("format") != FILE["format"]:
            content["example"] = example


def build(app: FastAPI, *, keys: bool) -> Json:
    document = get_openapi(
        title="normserve", version=VERSION, description=_introduction(), routes=app.routes, tags=_sections()
    )
    examples = reply_examples.ReplyExamples()
    for path, operations in document["paths"].items():
        for operation in operations.values():
            _complete(path, operation, keys=keys)
            for status, reply in operation["responses"].items():
                _add_example(reply, examples.find(path, status))
    components = document.setdefault("components", {})
    components["schemas"] = components.get("schemas", {}) | _schemas()
    if keys:
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    return document
