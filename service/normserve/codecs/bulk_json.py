"""JSON that is nearly all tensors, parsed a slice at a time.

Parsed whole, each number is a Python object, the objects overflow the caches, and the GIL is held throughout: a run
with 21 MiB of JSON then takes 2.0 times as long, and its parsing 12 times the memory. At 2 MiB the two ways are level.

This parser takes only what is plainly right, and leaves all else, with every error, to `json.parse`.
"""

import math
import operator
import re
import secrets
import struct
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import orjson

from normserve.tensors import Shape

MAX_REST = 2**18
"""The most text outside the large arrays."""
_LARGE_FROM = 2**13
_MOST_EXTENTS = 64
"""An array of no more numbers may be a shape, however much white space it has."""
_SLICE = 2**16
_MAX_RANK = 32
_MEMBER = re.compile(rb'"\s*:\s*(?=\[)')
_NUMERALS = b"0123456789+-.eE \t\r\n"


@dataclass(frozen=True)
class Numbers:
    """A large array stands in the document as a list of one of these, which only `json.read_elements` accepts."""

    values: np.ndarray
    """float64, flat."""
    shape: Shape


def parse(text: bytes) -> dict[str, Any] | None:
    rest, arrays, copied, position, room = [], {}, 0, 0, MAX_REST
    while member := _MEMBER.search(text, position, copied + room):
        start = position = member.end()
        # A member ends before the next key, or before the object's end.
        limit = _find(text, b"}", start, _find(text, b'"', start, len(text)))
        if (end := text.rfind(b"]", start, limit) + 1) - start >= _LARGE_FROM:
            if (numbers := _read_array(text, start, end)) is None or numbers.values.size <= _MOST_EXTENTS:
                return None
            arrays[token := secrets.token_hex(16)] = numbers
            rest += [text[copied:start], b'["%b"]' % token.encode()]
            room, copied, position = room - (start - copied), end, end
    if not arrays or len(text) - copied > room:
        return None
    try:
        # Had an array been inside a string, its token would now be outside, and no JSON.
        document = orjson.loads(b"".join([*rest, text[copied:]]))
    except orjson.JSONDecodeError:
        return None
    pending = [document]
    while pending:
        held = pending.pop()
        if type(held) is list and len(held) == 1 and type(held[0]) is str:
            held[0] = arrays.get(held[0], held[0])
        elif type(held) in (list, dict):
            pending += held.values() if type(held) is dict else held
    return document if type(document) is dict else None


def _find(text: bytes, mark: bytes, start: int, end: int) -> int:
    return end if (found := text.find(mark, start, end)) < 0 else found


def _read_array(text: bytes, start: int, end: int) -> Numbers | None:
    """Slices are cut at commas. With the brackets that are open there put back, each is JSON by itself."""
    slices = []
    while start <= end:
        cut = _find(text, b",", min(start + _SLICE, end), end)
        slices.append((start, cut, text[start:cut].translate(None, _NUMERALS)))
        start = cut + 1
    if (shape := _shape(b",".join(marks for *_, marks in slices))) is None:
        return None
    values, count, depth = np.empty(math.prod(shape)), 0, 0
    try:
        for start, cut, marks in slices:
            opened, depth = depth, depth + marks.count(b"[") - marks.count(b"]")
            level = orjson.loads(b"%b%b%b" % (b"[" * opened, text[start:cut], b"]" * depth))
            for _ in shape[1:]:
                level = reduce(operator.iconcat, level, [])
            struct.Struct(f"{len(level)}d").pack_into(values.data, count * values.itemsize, *level)
            count += len(level)
    except (orjson.JSONDecodeError, struct.error, TypeError):
        return None
    return Numbers(values, shape) if count == values.size else None


def _shape(marks: bytes) -> Shape | None:
    """The shape of the array that has exactly these brackets and commas. The first list at each depth suggests it."""
    if (rank := len(marks) - len(marks.lstrip(b"["))) > _MAX_RANK:
        return None
    shape: Shape = ()
    block = b""
    for level in range(1, rank + 1):
        length = marks.find(b"]" * level) + level - (rank - level)
        if (extent := (length - 1) // (len(block) + 1)) < 1:
            return None
        shape, block = (extent, *shape), b"[%b%b]" % ((block + b",") * (extent - 1), block)
    return shape if block == marks else None
