"""Splits a caller's keyword arguments into JSON and arrays, which is the form that the engine takes."""

import math
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import orjson

from normserve.client import _arrays
from normserve.codecs import json
from normserve.codecs.limits import TensorLimits
from normserve.codecs.tensor_files import with_file_data
from normserve.errors import Invalid
from normserve.models.checkpoint.local_tensors import LocalTensors
from normserve.tensors import BY_NUMPY, FLOATS, DType

_FLOAT_TYPES = {dtype.numpy.type for dtype in FLOATS}


class Request(NamedTuple):
    text: bytes
    """The JSON object, in which each array is only described."""
    arrays: dict[str, np.ndarray]
    """The arrays' data, under the names that a form's files would have."""


def _as_numpy(value: object, field: str = "a tensor") -> np.ndarray | None:
    """`value` as a NumPy array, if it is any kind of array or NumPy scalar."""
    if (array := _arrays.view(value, field)) is None and hasattr(value, "__array__") and not isinstance(value, type):
        return np.asarray(value)
    return array


def _array(value: object) -> np.ndarray | None:
    """`value`, if it is an array and not a scalar or a scalar's type."""
    return array if (array := _as_numpy(value)) is not None and array.ndim else None


def data_views(tensors: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """A view of each tensor's own memory, whether it is given bare or as the `data` of a dict. A list has none."""
    views = {name: _arrays.view(_as_tensor(value).get("data"), name) for name, value in tensors.items()}
    return {name: array for name, array in views.items() if array is not None}


def served_views(inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """A function's inputs as NumPy arrays in the machine's byte order. Each must be an array of a served dtype."""
    views = {}
    for name, value in inputs.items():
        array = _arrays.required_view(value, name)
        views[name] = array = array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
        if array.dtype not in BY_NUMPY:
            raise Invalid.at(name, "dtype_mismatch", f"{name} is {array.dtype}; convert it to the plan's dtype")
    return views


def with_dtypes(arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """The arrays as a run's inputs, with each integer dtype stated so that `for_plan` converts none."""
    return {name: {"data": x, "dtype": x.dtype.name} if x.dtype.kind in "iu" else x for name, x in arrays.items()}


def floats(value: object) -> np.ndarray | None:
    """`value` in the machine's byte order, if it is an array of a float dtype that is served."""
    if (array := _array(value)) is None or array.dtype.type not in _FLOAT_TYPES:
        return None
    return array.astype(array.dtype.type, copy=False)


def _integers(value: object) -> np.ndarray | None:
    return array if (array := _array(value)) is not None and array.dtype.kind in "iu" else None


def _as_tensor(value: object) -> dict[str, Any]:
    return dict(value) if isinstance(value, Mapping) else {"data": value}


def _integer_dtype(stated: object) -> DType | None:
    try:
        dtype = DType(_plain(stated))
    except (ValueError, TypeError):
        return None
    return dtype if dtype.is_integer else None


def _binary_data(tensor: Mapping[str, Any], *, image: bool = False) -> np.ndarray | None:
    """The tensor's data, if it can go as it is. What cannot goes as JSON numbers, which are floats by default.

    An integer array goes as it is only where integers are plainly meant: by a dtype, a quantization, or as an `image`.
    """
    if (array := _integers(tensor.get("data"))) is None:
        return floats(tensor.get("data"))
    stated = tensor.get("dtype")
    if stated is None and (image or tensor.get("quantization") is not None):
        stated = array.dtype
    if (dtype := _integer_dtype(stated)) is None:
        return None
    if array.dtype == dtype.numpy:
        return array
    fits = not array.size or dtype.lowest <= array.min() <= array.max() <= dtype.highest
    return array.astype(dtype.numpy) if fits else None  # If it does not fit, the server names the element.


def for_plan(inputs: Mapping[str, Any], dtypes: Callable[[], Mapping[str, str]]) -> Mapping[str, Any]:
    """A run's inputs, with a dtype for each integer array that states none. Only those call `dtypes`."""
    typed, wanted = inputs, None
    for name, value in inputs.items():
        if isinstance(value, np.ndarray) and value.dtype.kind == "f":  # the usual case, and a run may be short
            continue
        tensor = _as_tensor(value)
        if (array := _integers(tensor.get("data"))) is None or tensor.get("dtype") is not None:
            continue
        wanted = dtypes() if wanted is None else wanted
        if name not in wanted:
            continue
        if (dtype := DType(wanted[name])).is_integer:
            # An 8-bit array keeps its own type: the other one's zero point would give it other real values.
            typed = {**typed, name: tensor | {"dtype": array.dtype.name if array.itemsize == 1 else dtype.value}}
        elif array.itemsize == 1 and len(tensor) == 1:  # Every float type holds these exactly, so JSON adds nothing.
            typed = {**typed, name: array.astype(dtype.numpy)}
    return typed


def bare_arrays(inputs: Mapping[str, Any]) -> dict[str, np.ndarray] | None:
    """A run's inputs as arrays, if that loses nothing that they state."""
    arrays = {}
    for name, value in inputs.items():
        if not isinstance(value, Mapping):
            array = floats(value)
        elif value.keys() == {"data", "dtype"} and _integers(value["data"]) is not None:
            array = _binary_data(value)
        else:
            return None
        if array is None:
            return None
        arrays[name] = array
    return arrays


def only_name(open_tensors: Collection[str]) -> str:
    if len(names := list(open_tensors)) != 1:
        raise Invalid(f"The plan has {len(names)} open tensors; pass a dict with the keys {names}")
    return names[0]


def _plain(value: Any) -> Any:
    """`value` in types that orjson writes correctly. It would write infinity as null, which means an absent field."""
    if isinstance(value, os.PathLike):
        raise Invalid('A path is not a tensor; give it under its tensor\'s name, as in {"input": {"file": path}}')
    if isinstance(value, np.dtype | type):
        return np.dtype(value).name
    if name := _arrays.torch_dtype_name(value):
        return name
    if not isinstance(value, str | int | float) and (array := _as_numpy(value)) is not None:
        value = array.tolist()
    if isinstance(value, Mapping):
        return {name: _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return orjson.Fragment("NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity")
    return value


def dump(value: object) -> bytes:
    return orjson.dumps(_plain(value))


def _detach(fields: Any, arrays: dict[str, np.ndarray], prefix: str | None = "", images: Collection[str] = ()) -> Any:
    """`fields` with each array's data moved to `arrays`, under `prefix` and its name. With None it goes into JSON.

    `images` names the fields that are the input of `image_normalization`.
    """
    if not isinstance(fields, Mapping):
        return fields
    detached = dict(fields)
    for name, value in fields.items():
        stated = _as_tensor(value)
        _arrays.view(stated.get("data"), name)  # Refuses an array on a device, under its field's name.
        if (array := _binary_data(stated, image=name in images)) is None:
            continue
        del stated["data"]
        detached[name] = {"shape": array.shape, "dtype": array.dtype} | stated
        if prefix is None or prefix + name == "request":  # a form has its JSON under that name
            detached[name]["data"] = json.write_elements(array, flat=True)
        else:
            arrays[prefix + name] = array
    return detached


def _image_slots(operator: object) -> tuple[str, ...]:
    return ("input",) if isinstance(operator, str) and operator.lower() == "image_normalization" else ()


def _read_files(fields: Mapping[str, Any]) -> dict[str, Any]:
    """`fields`, with the data of each tensor that is given by `file` and `key`."""
    with LocalTensors(TensorLimits(max_rank=64)) as local:

        def read(file: object, key: str | None) -> np.ndarray:
            # JSON has no paths, so a request that an application only passes on cannot name one of its files.
            if not isinstance(file, os.PathLike):
                raise Invalid.at("file", "wrong_type", "file must be a pathlib.Path; text is never taken for a path")
            return local.read(file, key)

        return with_file_data(fields, read)


def flat_request(fields: Mapping[str, Any], operator: str | None = None) -> Request:
    """For an operator, or for a plan's inputs."""
    arrays: dict[str, np.ndarray] = {}
    return Request(dump(_detach(_read_files(fields), arrays, images=_image_slots(operator))), arrays)


def graph_request(fields: Mapping[str, Any]) -> Request:
    arrays: dict[str, np.ndarray] = {}
    request, images = _read_files(fields), set()
    if isinstance(nodes := request.get("nodes"), list | tuple):
        request["nodes"] = nodes = list(nodes)
        for at, node in enumerate(nodes):
            if isinstance(node, Mapping):
                slots = _image_slots(node.get("operator"))
                images |= {node[slot] for slot in slots if isinstance(node.get(slot), str)}
                nodes[at] = _detach(node, arrays, f"{node['name']}:" if "name" in node else None, slots)
    for section in {"inputs", "constants"}.intersection(request):
        request[section] = _detach(request[section], arrays, images=images)
    return Request(dump(request), arrays)
