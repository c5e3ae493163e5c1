"""A fast parser for JSON bodies that consist mostly of large arrays of numbers. It parses them one slice at a time.

A normal parser makes a Python object of every number. Those objects overflow the CPU's caches, and the GIL is held
throughout. With 21 MiB of JSON, a run then takes 2.0 times as long, and parsing takes 12 times the memory. At 2 MiB the
two parsers are equally fast.

This parser accepts only input that is clearly valid. Everything else goes to `json.parse`, which reports the errors.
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
"""The most bytes of text outside the large arrays. A body with more is left to the normal parser."""
_LARGE_FROM = 2**13
_MOST_EXTENTS = 64
"""An array with this many numbers or fewer could be a shape, so it must stay a list even if its text is long."""
_SLICE = 2**16
_MAX_RANK = 32
_MEMBER = re.compile(rb'"\s*:\s*(?=\[)')
_NUMERALS = b"0123456789+-.eE \t\r\n"


@dataclass(frozen=True)
class LargeArray:
    """The numbers of a large array.

    In the parsed document, the array is replaced by a list whose only item is this object. Only `json.read_elements`
    accepts that.
    """

    values: np.ndarray
    """The numbers as a flat float64 array."""
    shape: Shape


def parse(text: bytes) -> dict[str, Any] | None:
    """Returns the parsed object, or None if the normal parser must handle the text.

    Each large array is read separately and replaced in the text by a random token. The rest is parsed as usual, and the
    tokens are then replaced by the arrays.
    """
    rest, arrays, copied, position, room = [], {}, 0, 0, MAX_REST
    while member := _MEMBER.search(text, position, copied + room):
        start = position = member.end()
        # An object's member ends before the next key, or before the closing brace.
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
        # If an "array" was really inside a string, its token's quotes have broken that string, and parsing fails here.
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


def _read_array(text: bytes, start: int, end: int) -> LargeArray | None:
    """Parses one array in slices that are cut at commas. Each slice becomes valid JSON when its open brackets are
    added.
    """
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
    return LargeArray(values, shape) if count == values.size else None


def _shape(marks: bytes) -> Shape | None:
    """The shape of an array, given only its brackets and commas, or None if it is ragged.

    The first list at each depth gives that depth's extent, and the result is then checked against all of `marks`.
    """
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
