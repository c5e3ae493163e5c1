"""Builds the OpenAPI document from the routes' declarations, and adds the introduction, schemas and example replies."""

import json
from collections.abc import Iterator
from importlib.resources import files
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel, ConfigDict, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from normserve import messages
from normserve.api.docs import operator_text, reply_examples
from normserve.api.http.access import needs_key
from normserve.api.http.media_types import JSON, NPY, PROBLEM, SAFETENSORS, ZIP
from normserve.api.http.routing import FILE, MODELS, ref, schema_name
from normserve.engine.requests.schema import NodeOptions, request_model
from normserve.engine.settings import VERSION
from normserve.models.job import JobReport
from normserve.operators import OPERATORS

Json = dict[str, Any]

_SCHEMAS = "#/components/schemas/"
_ALWAYS_REPORTED = ("summary", "passed", "written")
"""The fields of a report that have a default, but that are set in every report that is sent."""
_NO_OBJECT = {"allOf": [{"required": ["json"], "properties": {"json": {"const": value}}} for value in (True, False)]}
"""Rules that no object can meet, and that every file and page does, since they apply only to objects.

A TypeScript client types a parsed reply as the union of all of its formats, and with a string in that union no field of
the JSON could be read. TypeScript reduces these rules to `never`, which leaves only the JSON's type.
"""


def _introduction() -> str:
    text = files(__package__).joinpath("introduction.md").read_text("utf-8")
    return text.replace("{operators}", ", ".join(f"[{name}](#/{name})" for name in OPERATORS))


def _sections() -> list[Json]:
    """The sections of the docs page, in the order in which it shows them."""
    sections = {
        "models": "Whole model files: ONNX models and safetensors checkpoints.",
        **{name: operator_text.summary(kind) for name, kind in OPERATORS.items()},
        "graphs": "Several operators in one plan, on one device, with one upload and one download.",
        "plans": "The plans that configure has stored. A run supplies the tensors that were configured without data.",
        "service": "This server's operators, devices, limits and health.",
        "open inference protocol": "The same plans, for Triton's and KServe's clients.",
    }
    return [{"name": name, "description": text} for name, text in sections.items()]


def _objects(value: object) -> Iterator[Json]:
    """Yield every JSON object that is nested in `value`."""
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


class _PublicNames(GenerateJsonSchema):
    def normalize_name(self, name: str) -> str:
        return schema_name(super().normalize_name(name))


def _schemas() -> Json:
    """The JSON schemas of all the types that routes refer to."""
    nodes = [ref(request_model(kind, NodeOptions)) for kind in OPERATORS.values()]
    # pydantic includes a report's computed fields only in the schema of the serialization mode.
    modes = {name: "serialization" if issubclass(model, JobReport) else "validation" for name, model in MODELS.items()}
    adapters: Any = [(name, modes[name], _adapter(model)) for name, model in MODELS.items()]
    _, document = TypeAdapter.json_schemas(adapters, ref_template=_SCHEMAS + "{model}", schema_generator=_PublicNames)
    schemas = document["$defs"]
    for schema in schemas.values():
        if "title" in schema:
            schema["title"] = schema_name(schema["title"])
    schemas["GraphRequest"]["properties"]["nodes"]["items"] = {"oneOf": nodes}
    for name in ("Descriptor", "OutputTensor"):
        schemas[name]["properties"] |= {"dtype": {"$ref": _SCHEMAS + "DType"}, "layout": {"$ref": _SCHEMAS + "Layout"}}
    # In Python this field is JSON that is already written, so its annotation cannot say what it holds.
    schemas["OutputTensor"]["properties"]["data"] |= TypeAdapter(list[Any] | messages.Figure).json_schema()
    for name, model in MODELS.items():
        if issubclass(model, JobReport):
            schemas[name]["required"] += [field for field in _ALWAYS_REPORTED if field in model.model_fields]
    for schema in _objects(schemas):
        # Every integer field has the bounds ±2**53. Showing them would hide the field's real range.
        for bound in ("exclusiveMinimum", "exclusiveMaximum"):
            if schema.get(bound) in (-(2**53), 2**53):
                del schema[bound]
        for name, field in schema.get("properties", {}).items():
            _put_default_in_words(field, required=name in schema.get("required", ()))
    return schemas


def _put_default_in_words(field: Json, *, required: bool) -> None:
    """Moves a field's default to its description, because openapi-typescript requires every field that has one."""
    default = field.pop("default", None)
    if not (required or "const" in field or default in (None, [], {})):
        field["description"] = f"{field.get('description', '')} The default is `{json.dumps(default)}`.".lstrip()


def _describe_files(operation: Json) -> None:
    """Adjusts the schemas of the files that a route takes and returns, so that a TypeScript client needs no cast."""
    for media_type, content in operation.get("requestBody", {}).get("content", {}).items():
        if media_type in (NPY, SAFETENSORS, ZIP):
            # OpenAPI 3.1 gives raw bytes no JSON type. As a string, the body could not be a Blob or a Buffer.
            content["schema"] = {"contentMediaType": media_type}
    for reply in operation["responses"].values():
        formats = reply.get("content", {})
        for media_type in formats.keys() - {JSON} if JSON in formats else ():
            formats[media_type] = {"schema": formats[media_type].get("schema", FILE) | _NO_OBJECT}


def _add_common_parts(path: str, operation: Json, *, keys: bool) -> None:
    """Add to a route its error reply, its need for an API key, and its operator's reference text."""
    error = (
        {JSON: {"schema": ref(messages.ProtocolError)}}
        if path.startswith("/v2")
        else {PROBLEM: {"schema": ref(messages.Error)}}
    )
    operation["responses"].pop("422", None)
    operation["responses"]["default"] = {"description": "An error. Its message says what to change.", "content": error}
    if keys and needs_key(path):
        operation["security"] = [{"key": []}]
    kind = OPERATORS.get(operation["tags"][0])
    if kind and JSON in operation.get("requestBody", {}).get("content", {}):
        operation["description"] += "\n\n" + operator_text.reference(kind)


def _add_example(reply: Json, example: object) -> None:
    """Adds the example to the reply's JSON format, or else to its only one."""
    if example is not None and (formats := reply.get("content")):
        formats.get(JSON, next(iter(formats.values())))["example"] = example


def build(app: FastAPI, *, keys: bool) -> Json:
    """Build the document. `keys` says whether the server requires API keys."""
    document = get_openapi(
        title="normserve", version=VERSION, description=_introduction(), routes=app.routes, tags=_sections()
    )
    examples = reply_examples.ReplyExamples()
    for path, operations in document["paths"].items():
        for operation in operations.values():
            _add_common_parts(path, operation, keys=keys)
            _describe_files(operation)
            for status, reply in operation["responses"].items():
                _add_example(reply, examples.find(path, status))
    components = document.setdefault("components", {})
    components["schemas"] = components.get("schemas", {}) | _schemas()
    if keys:
        components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    return document
