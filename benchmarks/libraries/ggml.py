"""ggml's float32 CPU norms as kernels for `normserve check`, through ctypes. They have no gamma or beta.

Set GGML_LIBRARIES to the folder that holds libggml-base.so and libggml-cpu.so, which come with llama.cpp.
"""

import ctypes
import os
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

FOLDER = Path(os.environ["GGML_LIBRARIES"])
base, cpu = (ctypes.CDLL(FOLDER / f"libggml-{part}.so", ctypes.RTLD_GLOBAL) for part in ("base", "cpu"))
base.ggml_version.restype = c_char_p
VERSION = base.ggml_version().decode()


class Parameters(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class Tensor(ctypes.Structure):
    """The start of ggml_tensor, up to its pointer to the data."""

    _fields_ = (
        *(("type", c_int), ("buffer", c_void_p), ("ne", c_int64 * 4), ("nb", c_size_t * 4), ("op", c_int)),
        *(("op_params", c_int * 16), ("flags", c_int), ("src", c_void_p * 10), ("view_src", c_void_p)),
        *(("view_offs", c_size_t), ("data", c_void_p)),
    )


def _call(name, *arguments, result=c_void_p):
    function = getattr(base, name)
    function.restype = result
    return function(*arguments)


def _point_at(tensor, array):
    """ggml lists its axes from the innermost outwards."""
    tensor.contents.data = array.ctypes.data
    tensor.contents.nb[: array.ndim] = array.strides[::-1]


def _run(name, input, output, *attributes):
    if input.size and input.strides[-1] != input.itemsize:
        raise NotImplementedError("ggml asserts that the values of a row are adjacent")
    context = c_void_p(_call("ggml_init", Parameters(2**24, None, True)))
    extents = (c_int64 * input.ndim)(*input.shape[::-1])
    source = _call("ggml_new_tensor", context, 0, input.ndim, extents, result=ctypes.POINTER(Tensor))
    result = _call(name, context, source, *attributes, result=ctypes.POINTER(Tensor))
    _point_at(source, input)
    _point_at(result, output)
    graph = c_void_p(_call("ggml_new_graph", context))
    _call("ggml_build_forward_expand", graph, result)
    cpu.ggml_graph_compute_with_ctx(context, graph, 1)
    _call("ggml_free", context)


def layer_normalization(input, epsilon, output):
    _run("ggml_norm", input, output, c_float(epsilon))


def rms_normalization(input, epsilon, output):
    _run("ggml_rms_norm", input, output, c_float(epsilon))


def l2_normalization(input, epsilon, output):
    _run("ggml_l2_norm", input, output, c_float(epsilon))


def group_normalization(input, epsilon, groups, output):
    _run("ggml_group_norm", input, output, groups, c_float(epsilon))
