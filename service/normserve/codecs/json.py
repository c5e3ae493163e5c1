"""Parses JSON bodies, and converts between JSON's nested lists and NumPy arrays."""

import codecs
import math
import operator
import struct
from collections.abc import Iterable
from functools import cache, reduce
from itertools import accumulate
from typing import Any

import numpy as np
import orjson
import pydantic_core

from normserve.codecs.bulk_json import LargeArray
from normserve.codecs.limits import TensorLimits
from normserve.codecs.signatures import advice
from normserve.errors import Invalid, Malformed, NormserveError, TooLarge
from normserve.tensors import DType, Shape

_NON_FINITE: dict[str | None, float] = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_KINDS = {type(None): "null", bool: "a boolean", str: "another string", dict: "an object"}
_BINARY = "application/x-npy or application/x-safetensors"


def parse(body: bytes, limits: TensorLimits) -> object:
    """Parses a body. The bare words `NaN` and `Infinity` become floats, but a number such as 1e999 is an error."""
    check_text(body, limits)
    body = body.removeprefix(codecs.BOM_UTF8)
    try:
        return orjson.loads(body)
    except orjson.JSONDecodeError as error:
        if b"NaN" not in body and b"Infinity" not in body:
            raise _parse_error(body, error) from None
    # pydantic accepts bare NaN and Infinity, but also reads 1e999 as Infinity. So orjson first checks the text with
    # those words replaced by 0. The appended "?" makes orjson fail at the very end, before it builds any objects.
    try:
        orjson.loads(body.replace(b"NaN", b"0  ").replace(b"Infinity", b"0       ") + b"?")
    except orjson.JSONDecodeError as error:
        if error.pos < len(error.doc) - 1:
            raise _parse_error(body, error) from None
    try:
        return pydantic_core.from_json(body, cache_strings=False)
    except ValueError as error:
        raise Malformed(f"The body is not valid JSON: {error}") from None


def check_text(text: bytes, limits: TensorLimits) -> None:
    """Raises `TooLarge` if the text would parse into too many objects.

    It counts commas and brackets without parsing, so those inside strings count too.
    """
    size, values, lists = len(text), 0, 0
    if min(limits.max_json_values, limits.max_json_lists) <= size <= limits.max_json_bytes:
        marks = np.frombuffer(text, np.uint8)
        values = int(np.count_nonzero(marks == ord(","))) + 1
        lists = int(np.count_nonzero(marks == ord("[")) + np.count_nonzero(marks == ord("{")))
    if excess := _excess(size, values, lists, limits):
        found = advice(text, "json") or f"; send large tensors as multipart/form-data, {_BINARY}"
        raise TooLarge(f"The JSON has {excess}{found}")


def check_reply(shapes: Iterable[Shape], limits: TensorLimits, *, flat: bool = False) -> None:
    """Raises `TooLarge` if tensors of these shapes are certain to exceed a limit when they are written as JSON."""
    values = lists = 0
    for shape in shapes:
        *outer, count = accumulate(shape, operator.mul, initial=1)
        values += count
        lists += 1 if flat else sum(outer)
    if excess := _excess(len("0.0,") * values, values, lists, limits):
        ask = "binary tensor data" if flat else f"a binary format, with Accept: {_BINARY}"
        raise TooLarge(f"A JSON reply would have at least {excess}; ask for {ask}")


def _excess(size: int, values: int, lists: int, limits: TensorLimits) -> str | None:
    """Describes the first count that is over its limit, or returns None."""
    counts = [
        (values, limits.max_json_values, "values"),
        (lists, limits.max_json_lists, "lists"),
        (size, limits.max_json_bytes, "bytes"),
    ]
    return next((f"{n:,} {unit}, and the limit is {limit:,}" for n, limit, unit in counts if n > limit), None)


def _parse_error(body: bytes, error: orjson.JSONDecodeError) -> NormserveError:
    if not body.strip():
        return Malformed("The body is empty; it must be JSON")
    if error.msg.startswith("number is infinity"):
        field = _path_at_end(body.decode()[: error.pos])
        message = f'{field} is too large for float64; write "Infinity" if that is meant'
        return Invalid.at(field, "number_out_of_range", message)
    found = advice(body, "json") or f": {error.msg} at line {error.lineno}, column {error.colno}"
    return Malformed(f"The body is not valid JSON{found}")


def _path_at_end(start: str) -> str:
    """Given the valid beginning of a document, returns the path of the next value in it, such as `input.data[3]`."""
    try:
        value = pydantic_core.from_json(start + "null", allow_partial=True)
    except ValueError:  # The document is nested more deeply than pydantic can parse.
        value = None
    path = ""
    while value:
        key = next(reversed(value)) if isinstance(value, dict) else len(value) - 1
        path += f".{key[:60]}" if isinstance(key, str) else f"[{key}]"
        value = value[key] if isinstance(value[key], list | dict) else None
    return path.removeprefix(".") or "body"


def read_elements(
    field: str, data: object, dtype: DType, shape: Shape | None, limits: TensorLimits, *, null_is_nan: bool = False
) -> np.ndarray:
    """Converts parsed JSON to an array. `data` is nested lists, or a flat list if `shape` is given."""
    nesting, first = [], data
    while type(first) is list:
        nesting.append(len(first))
        first = first[0] if first else None
    found = first.shape if isinstance(first, LargeArray) else tuple(nesting)
    limits.check_shape(field, found)
    elements = [] if isinstance(first, LargeArray) else _flatten(field, data, found)
    if shape is not None:
        _check_stated_shape(field, shape, found, limits)
    values = first.values if isinstance(first, LargeArray) else _numbers(field, elements, found, dtype, null_is_nan)
    return _convert(field, values, found, dtype).reshape(found if shape is None else shape)


def _convert(field: str, values: np.ndarray, shape: Shape, dtype: DType) -> np.ndarray:
    """Converts flat float64 values to `dtype`. A float type rounds them, and an integer type must hold them exactly."""
    if dtype.is_integer:
        with np.errstate(invalid="ignore"):
            array = values.astype(dtype.numpy)  # A value that does not fit changes, which the next line detects.
        if (unfit := array != values).any():
            raise _not_an_integer(field, int(unfit.argmax()), shape, dtype)
        return array
    array = dtype.round(values)
    if array is not values and (overflowed := np.isinf(array) & np.isfinite(values)).any():
        raise _too_large(field, int(overflowed.argmax()), shape, dtype)
    return array


def _flatten(field: str, data: object, shape: Shape) -> list[Any]:
    level: list[Any] = [data]
    for depth, extent in enumerate(shape):
        if set(map(type, level)) != {list} or set(map(len, level)) != {extent}:
            at, odd = next((i, row) for i, row in enumerate(level) if type(row) is not list or len(row) != extent)
            what = f"has {len(odd)} elements" if type(odd) is list else "is not a list"
            model = f"{_path(field, 0, shape[:depth])} is a list of {extent}"
            raise Invalid.at(field, "ragged_data", f"{_path(field, at, shape[:depth])} {what}, but {model}")
        level = level[0] if len(level) == 1 else reduce(operator.iconcat, level, [])
    return level


def _check_stated_shape(field: str, shape: Shape, found: Shape, limits: TensorLimits) -> None:
    limits.check_shape(field, shape)
    if min(shape, default=0) < 0:
        message = f"{field} has data, so its shape {list(shape)} cannot have an open or negative extent"
        raise Invalid.at(field, "open_extent_with_data", message)
    count = math.prod(shape)
    # Nested lists cannot show the extents after an empty axis: `[]` fits both [0] and [0, 3].
    if found not in ((count,), shape[: shape.index(0) + 1] if count == 0 else shape):
        what = f"{found[0]:,} elements" if len(found) == 1 else f"lists nested as {list(found)}"
        message = f"{field} has {what}, but the shape {list(shape)} needs {count:,}, flat or nested as it says"
        raise Invalid.at(field, "data_shape_mismatch", message)


def _numbers(field: str, elements: list[Any], shape: Shape, dtype: DType, null_is_nan: bool) -> np.ndarray:
    values = np.empty(len(elements))
    try:
        # struct is the fastest way to convert. It refuses anything but numbers and booleans, which become 0 and 1.
        struct.Struct(f"{len(elements)}d").pack_into(values.data, 0, *elements)
        if not ((values == 0) | (values == 1)).any() or bool not in set(map(type, elements)):
            return values
    except struct.error:
        pass
    words = _NON_FINITE | {None: math.nan} if null_is_nan else _NON_FINITE
    numbers = []
    for at, element in enumerate(elements):
        kind = type(element)
        if kind is float or kind is int:
            try:
                numbers.append(float(element))
            except OverflowError:
                raise _too_large(field, at, shape, dtype if dtype.is_integer else DType.FLOAT64) from None
        elif kind is list:
            message = f"{_path(field, at, shape)} is a list, but {_path(field, 0, shape)} is not"
            raise Invalid.at(field, "ragged_data", message)
        elif kind is not dict and element in words:
            numbers.append(words[element])
        else:
            allowed = _range(dtype) if dtype.is_integer else 'a number, "NaN", "Infinity" or "-Infinity"'
            message = f"{_path(field, at, shape)} must be {allowed}, but is {_KINDS[kind]}"
            raise Invalid.at(field, "not_a_number", message)
    return np.array(numbers, np.float64)


def _range(dtype: DType) -> str:
    return f"a whole number from {dtype.lowest:g} to {dtype.highest:g}, as {dtype} holds"


def _not_an_integer(field: str, at: int, shape: Shape, dtype: DType) -> Invalid:
    message = f"{_path(field, at, shape)} must be {_range(dtype)}; send the stored integers, not their real values"
    return Invalid.at(field, "number_out_of_range", message)


def _too_large(field: str, at: int, shape: Shape, dtype: DType) -> Invalid:
    if dtype.is_integer:
        return _not_an_integer(field, at, shape, dtype)
    message = f"{_path(field, at, shape)} is too large for {dtype}, which ends at ±{dtype.highest:.6g}"
    return Invalid.at(field, "number_out_of_range", message)


def _path(field: str, at: int, shape: Shape) -> str:
    return field + "".join(f"[{index}]" for index in np.unravel_index(at, shape))


def write_elements(array: np.ndarray, *, flat: bool = False) -> orjson.Fragment:
    """Writes each element with the fewest digits that read back to the same value in its dtype.

    Values that are not finite are written as the strings "NaN", "Infinity" and "-Infinity".
    """
    values = np.ascontiguousarray(array.reshape(-1) if flat else array)
    if values.itemsize == 2:
        values = _shortest_decimals(DType.of(array)).take(values.view(np.uint16))
    text = orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY)
    if array.dtype == np.float32 and (np.abs(values).view(np.uint32) == 0x15AE43FD).any():
        # Parsers read a float32 by way of float64. This is the only float32 whose shortest digits then round to its
        # neighbour.
        text = text.replace(b"7.038531e-26", b"7.0385307e-26")
    if (special := values[~np.isfinite(values)]).size:
        words = np.array([b'"NaN"', b'"Infinity"', b'"-Infinity"'], object)[(special > 0) + 2 * (special < 0)]
        text = text.replace(b"null", b"%b") % tuple(words)
    return orjson.Fragment(text if flat or array.ndim else text[1:-1])


@cache
def _shortest_decimals(dtype: DType) -> np.ndarray:
    """For each bit pattern of a 16-bit float type, the float32 that prints as that value's shortest decimal."""
    with np.errstate(all="ignore"):
        exact = np.arange(2**16, dtype=np.uint16).view(dtype.numpy).astype(np.float64)
        best, exponent = exact.copy(), np.floor(np.log10(np.abs(exact)))
        for digits in range(5, 0, -1):
            up, down = 10 ** np.maximum(digits - 1 - exponent, 0), 10 ** np.maximum(exponent + 1 - digits, 0)
            scaled = exact * up / down
            nearest = np.rint(scaled)
            # At a power of two, the range that rounds to the value is wider above than below. The second nearest
            # decimal may then round to the value although the nearest does not.
            for significand in (nearest + np.sign(scaled - nearest), nearest):
                decimal = significand * down / up
                best = np.where(dtype.round(decimal) == exact, decimal, best)
        return best.astype(np.float32)
