"""Generates the Markdown that describes an operator on the docs page: its formula, tensors and attributes."""

import json
import sys
from collections.abc import Iterable, Sequence
from inspect import getdoc
from typing import Any

from normserve.operators.activation_functions import PARAMETERS, Name
from normserve.operators.base import Operator

Schema = dict[str, Any]

_ACTIVATION_FORMULAS = {
    Name.RELU: "max(0, x)",
    Name.BOUNDED_RELU: "min(upper, max(0, x))",
    Name.LU_BOUNDED_RELU: "min(upper, max(lower, x))",
    Name.LEAKY_RELU: "x if x > 0, else slope · x",
    Name.ELU: "x if x > 0, else scale · (exp(x) − 1)",
    Name.SOFT_RELU: "ln(1 + exp(x))",
    Name.LOGISTIC: "1 / (1 + exp(−x))",
    Name.TANH: "scale · tanh(slope · x)",
    Name.LINEAR: "slope · x + offset",
    Name.HARD_SWISH: "x · min(max(x + 3, 0), 6) / 6",
    Name.SWISH: "x / (1 + exp(−slope · x))",
    Name.GELU: "x · (1 + erf(x / sqrt(2))) / 2",
    Name.ABS: "abs(x)",
    Name.SQUARE: "x²",
    Name.SQRT: "sqrt(x)",
    Name.IDENTITY: "x",
}
_TYPE_NAMES = {"number": "A number", "integer": "A whole number", "boolean": "`true` or `false`", "string": "Text"}


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", "&#124;") for cell in line) + " |" for line in lines)


def _literal(value: object) -> str:
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def summary(kind: type[Operator]) -> str:
    """The operator's purpose, from its class's docstring, and its formula, from its module's docstring."""
    return f"{getdoc(kind)}\n\n```\n{getdoc(sys.modules[kind.__module__])}\n```"


def _values(schema: Schema, definitions: dict[str, Schema]) -> str:
    """The values that an attribute takes, in words."""
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        return "A function, listed below" if name == "Activation" else _values(definitions[name], definitions)
    if "anyOf" in schema:
        return ", or ".join(_values(each, definitions) for each in _not_null(schema))
    if "enum" in schema:
        return ", ".join(map(_literal, schema["enum"]))
    if "properties" in schema:
        return "`{" + ", ".join(f'"{name}": …' for name in schema["properties"]) + "}`"
    match schema:
        case {"minimum": low, "maximum": high}:
            return f"{_TYPE_NAMES[schema['type']]}, {low:g} to {high:g}"
        case {"minimum": low}:
            return f"{_TYPE_NAMES[schema['type']]}, {low:g} or more"
    return _TYPE_NAMES[schema["type"]]


def _not_null(schema: Schema) -> list[Schema]:
    return [each for each in schema["anyOf"] if each.get("type") != "null"]


def _activation_table() -> str:
    def parameters(name: Name) -> str:
        listed = PARAMETERS.get(name, {}).items()
        return ", ".join(f"`{key}`" + ("" if value is None else f" ({value:g} by default)") for key, value in listed)

    rows = [(f"`{name}`", _ACTIVATION_FORMULAS[name], parameters(name)) for name in Name]
    usage = 'Write a name, as in `"relu"`, or an object, as in `{"function": "bounded_relu", "upper": 6}`.'
    return f"{usage}\n\n{_table(['Function', 'f(x)', 'Parameters'], rows)}"


def reference(kind: type[Operator]) -> str:
    """The operator's summary, a table of its tensors, and a table of its attributes."""
    schema = kind.model_json_schema()
    required, attributes = schema.get("required", []), schema["properties"]

    def row(name: str) -> list[str]:
        attribute = attributes[name]
        default = "None" if attribute.get("default") is None else _literal(attribute["default"])
        values = _values(attribute, schema.get("$defs", {}))
        return [f"`{name}`", values, "**Required**" if name in required else default, attribute["description"]]

    tensors = [(f"`{s.name}`", "Optional" if s.optional else "**Required**", s.description) for s in kind.slots]
    parts = [
        summary(kind),
        _table(["Tensor", "", "Meaning"], tensors),
        _table(
            ["Attribute", "Values", "Default", "Meaning"], map(row, sorted(attributes, key=lambda n: n not in required))
        ),
    ]
    if "activation" in attributes:
        state = " open" if "activation" in required else ""
        parts.append(f"<details{state}><summary>Activation functions</summary>\n\n{_activation_table()}\n\n</details>")
    return "\n\n".join(parts)
