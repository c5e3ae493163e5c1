"""The dtypes and shapes of a model's inputs, and seeded random values to run it on when there is no sample."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from normserve.errors import Invalid, quoted
from normserve.models.onnx.editor import Editor
from normserve.models.onnx.graph import attribute, operand
from normserve.models.onnx.runtime import Feed, Unrunnable
from normserve.models.refusals import unknown_name
from normserve.models.samples import KV_CACHE, InputType
from normserve.pipeline.options import option

DYNAMIC_SIZES = ((2, 32), (1, 64), (1, 224), (2, 7), (8, 8), (1, 1), (1, 1024))
"""Sizes to try in turn until a model runs: one for a dynamic first axis, and one for all other dynamic axes.

The last pair is long enough for one frame of audio.
"""
_MAX_DYNAMIC_ELEMENTS = 2**27
"""The limit for one seeded input. An input with several dynamic axes would exhaust memory at the larger sizes."""


def input_types(model: ir.Model) -> dict[str, InputType]:
    """The model's inputs as it declares them. One that is not a tensor has the dtype object."""
    types = {}
    for value in model.graph.inputs:
        if value.is_initializer() and model.ir_version < 4:
            continue  # IR 3 had to list every constant as an input
        dtype = value.dtype.numpy() if isinstance(value.type, ir.TensorType) and value.dtype else np.dtype(object)
        shape = None if value.shape is None else tuple(map(_extent, value.shape))
        if shape and KV_CACHE.fullmatch(value.name or "") and not isinstance(shape[-1], int) and dtype.kind == "f":
            shape = (*shape[:-1], _head_size(value) or shape[-1])
        types[value.name or ""] = InputType(dtype, shape, optional=value.is_initializer())
    return types


def _head_size(cache: ir.Value) -> int | None:
    """The last dimension of a KV cache, which onnxruntime-genai leaves open, from the attention node that reads it."""
    for node in cache.consumers():
        query, heads = operand(node, 0), attribute(node, "num_heads")
        if node.op_type == "GroupQueryAttention" and query is not None and query.shape and heads:
            if operand(node, 1) is None:  # The first input then holds the keys and the values too.
                heads += 2 * attribute(node, "kv_num_heads", 0)
            return width // heads if isinstance(width := query.shape[-1], int) else None
    return None


def inferred_input_types(editor: Editor) -> dict[str, InputType]:
    """The model's inputs, with the dynamic dimensions filled in that its layers fix, such as a Conv's channels."""
    types = input_types(editor.model)
    for value in editor.model.graph.inputs:
        name, inferred = value.name or "", editor.shapes.get(value)
        if name in types and inferred is not None:
            declared = types[name].shape or (None,) * len(inferred)
            shape = (known if isinstance(known, int) else own for own, known in zip(declared, inferred, strict=True))
            types[name] = replace(types[name], shape=tuple(shape))
    return types


def _extent(dim: int | ir.SymbolicDim) -> int | str | None:
    if isinstance(dim, int):
        return dim if dim >= 0 else None  # PaddlePaddle writes -1 for a dynamic dimension
    return dim.value


def with_shapes(inputs: Mapping[str, InputType], shapes: Mapping[str, Sequence[int]]) -> dict[str, InputType]:
    """The inputs with the shapes that the user gave in the input_shape option."""
    for name, extents in shapes.items():
        if name not in inputs:
            raise unknown_name("input_shape", name, "input", inputs)
        if not inputs[name].has_shape(tuple(extents)):
            message = f"{option('input_shape')} gives {quoted(name)} {list(extents)}, but it has {inputs[name]}"
            raise Invalid.at("input_shape", "shape_mismatch", message)
    return {**inputs, **{name: InputType(inputs[name].dtype, tuple(extents)) for name, extents in shapes.items()}}


def sizes_to_try(inputs: Mapping[str, InputType]) -> Sequence[tuple[int, int]]:
    is_dynamic = any(not isinstance(extent, int) for each in inputs.values() for extent in each.shape or ())
    return DYNAMIC_SIZES if is_dynamic else DYNAMIC_SIZES[:1]


def seeded_feed(inputs: Mapping[str, InputType], seed: int, dynamic_sizes: tuple[int, int]) -> Feed:
    """Made-up inputs for one run. Raises Unrunnable for an input that cannot be made up."""
    random, feed = np.random.default_rng(seed), {}
    for name, wanted in sorted(inputs.items()):
        if wanted.optional:
            continue
        shape = [e if isinstance(e, int) else dynamic_sizes[axis > 0] for axis, e in enumerate(wanted.shape or ())]
        try:
            if shape != list(wanted.shape or ()) and math.prod(shape) > _MAX_DYNAMIC_ELEMENTS:
                raise ValueError
            feed[name] = _seeded_values(random, seed, name, wanted.dtype, shape)
        except ValueError:
            raise Unrunnable(f"seeded values for input {name} cannot be made in the shape {shape}") from None
    return feed


def _seeded_values(random: np.random.Generator, seed: int, name: str, dtype: np.dtype, shape: list[int]) -> np.ndarray:
    if dtype.kind == "f":
        return np.asarray(random.standard_normal(shape, np.float32), dtype)
    if dtype.kind not in "biu":
        raise Unrunnable(f"input {name} is not a tensor of plain numbers, so there are no seeded values for it")
    # A single integer or boolean may be an If's condition or a Loop's trip count. Seeds 0 and 1 then take both
    # branches, and run the loop once and twice.
    if np.prod(shape) == 1:
        return np.full(shape, seed == 0 if dtype.kind == "b" else seed + 1, dtype)
    pixels = dtype == np.uint8  # other integers are indices or masks
    return random.integers(0, 256 if pixels else 2, shape).astype(dtype)
