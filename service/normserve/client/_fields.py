"""Splits a caller's keyword arguments into JSON and arrays, which is the form that the engine takes."""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import orjson

from normserve.codecs import json
from normserve.errors import Invalid
from normserve.tensors import FLOATS

_FLOAT_TYPES = {dtype.numpy.type for dtype in FLOATS}


class Request(NamedTuple):
    text: bytes
    """The JSON object, in which each array is only described."""
    arrays: dict[str, np.ndarray]
    """The arrays' data, under the names that a form's files would have."""


def floats(value: object) -> np.ndarray | None:
    """`value` in the machine's byte order, if it is an array of a float dtype that is served."""
    if not hasattr(value, "__array__") or isinstance(value, type):
        return None
    array = np.asarray(value)
    return array.astype(array.dtype.type, copy=False) if array.ndim and array.dtype.type in _FLOAT_TYPES else None


def all_floats(inputs: Mapping[str, Any]) -> dict[str, np.ndarray] | None:
    arrays = {name: array for name, value in inputs.items() if (array := floats(value)) is not None}
    return arrays if len(arrays) == len(inputs) else None


def only_name(open_tensors: Collection[str]) -> str:
    if len(names := list(open_tensors)) != 1:
        raise Invalid(f"The plan has {len(names)} open tensors; pass a dict with the keys {names}")
    return names[0]


def _plain(value: Any) -> Any:
    """What orjson writes faithfully. Left to itself it writes an infinite bound as null, which means absent."""
    if isinstance(value, np.dtype | type):
        return np.dtype(value).name
    if hasattr(value, "__array__"):
        value = np.asarray(value).tolist()
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return orjson.Fragment("NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity")
    return value


def dump(value: object) -> bytes:
    return orjson.dumps(_plain(value))


def _detach(fields: Any, arrays: dict[str, np.ndarray], prefix: str | None = "") -> Any:
    """`fields` with each array's data moved to `arrays`, under `prefix` and its name. With None it goes into JSON."""
    if not isinstance(fields, Mapping):
        return fields
    detached = dict(fields)
    for name, value in fields.items():
        stated = dict(value) if isinstance(value, Mapping) else {"data": value}
        if (array := floats(stated.pop("data", None))) is None:
            continue
        detached[name] = {"shape": array.shape, "dtype": array.dtype} | stated
        if prefix is None or prefix + name == "request":  # a form has its JSON under that name
            detached[name]["data"] = json.write_elements(array, flat=True)
        else:
            arrays[prefix + name] = array
    return detached


def flat_request(fields: Mapping[str, Any]) -> Request:
    """For an operator, or for a plan's inputs."""
    arrays: dict[str, np.ndarray] = {}
    return Request(dump(_detach(fields, arrays)), arrays)


def graph_request(fields: Mapping[str, Any]) -> Request:
    arrays: dict[str, np.ndarray] = {}
    request = dict(fields)
    for section in {"inputs", "constants"}.intersection(request):
        request[section] = _detach(request[section], arrays)
    if isinstance(nodes := request.get("nodes"), list | tuple):
        request["nodes"] = [
            _detach(node, arrays, f"{node['name']}:" if isinstance(node, Mapping) and "name" in node else None)
            for node in nodes
        ]
    return Request(dump(request), arrays)
