"""The kinds of array that a caller may pass, seen as NumPy arrays, and the rules for `out`.

Neither PyTorch nor pyopencl is imported here. A caller who passes one of their arrays has imported it already.
"""

import ctypes
import sys
from collections.abc import Collection, Mapping
from itertools import combinations
from typing import Any

import numpy as np

from normserve.errors import Invalid
from normserve.tensors import Descriptor, DType, address_of

_DLPACK_HOST_DEVICES = (1, 3, 11)
"""The CPU, and the host memory that CUDA and ROCm have pinned."""
_DLPACK_UINT, _DLPACK_BFLOAT = 1, 4
_DLPACK_TYPE_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}
"""Where `dl_tensor.dtype.code` lies in each of DLPack's two structures, on a 64-bit system."""
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _is_instance(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_torch(value: object) -> bool:
    return _is_instance(value, "torch", "Tensor")


def is_opencl(value: object) -> bool:
    return _is_instance(value, "pyopencl.array", "Array")


def torch_dtype_name(value: object) -> str | None:
    return str(value).removeprefix("torch.") if _is_instance(value, "torch", "dtype") else None


def refusal(field: str, value: object, advice: str, detail: str = "") -> Invalid:
    kind = f"{type(value).__module__}.{type(value).__qualname__}".removeprefix("builtins.")
    return Invalid.at(field, "wrong_type", f"{field} is a {kind}{detail}; {advice}")


def view(value: Any, field: str) -> np.ndarray | None:
    """A NumPy array on the memory of a NumPy, PyTorch or DLPack array, or None for any other kind of value.

    It raises `Invalid` for an array that is not in the host's memory.
    """
    if isinstance(value, np.ndarray):
        if _is_instance(value, "numpy.ma", "MaskedArray") and np.ma.is_masked(value):
            raise refusal(
                field, value, "replace them with .filled(value)", " with masked values, which no kernel skips"
            )
        return np.asarray(value)
    if is_torch(value):
        return _torch_view(value, field)
    if is_opencl(value):
        advice = "only an in-process run takes one, as a bare input or as `out` for such an input; copy it with .get()"
        raise refusal(field, value, advice)
    if isinstance(value, type) or not (hasattr(value, "__dlpack__") and hasattr(value, "__dlpack_device__")):
        return None
    if value.__dlpack_device__()[0] not in _DLPACK_HOST_DEVICES:
        raise refusal(field, value, "copy it to the CPU first", " that is not in the host's memory")
    exporter = _Exporter(value)
    try:
        array = np.from_dlpack(exporter)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise refusal(field, value, "convert it to a NumPy array", f" that DLPack cannot share ({error})") from None
    return array.view(DType.BFLOAT16.numpy) if exporter.is_bfloat16 else array


def required_view(value: object, field: str) -> np.ndarray:
    if (array := view(value, field)) is None:
        raise refusal(field, value, "pass a NumPy array, a PyTorch or DLPack tensor on the CPU, or a pyopencl Array")
    return array


def _torch_view(tensor: Any, field: str) -> np.ndarray:
    torch = sys.modules["torch"]
    if not tensor.is_cpu:
        raise refusal(field, tensor, "move it with .cpu()", f" on the device {tensor.device}")
    if _is_tracing(torch):  # The trace would hold this run's result as a constant.
        advice = "call normserve outside torch.jit.trace, torch.export, make_fx and FakeTensorMode"
        raise refusal(field, tensor, advice, " that is being traced")
    try:
        if tensor.numel() and not has_memory(tensor, tensor.data_ptr()):  # `numpy` would show uninitialized memory.
            advice = "its storage has been freed, or it stands for another tensor, as in torch.func.functionalize"
            raise refusal(field, tensor, advice, " with no memory of its own")
        if tensor.dtype is torch.bfloat16:
            return tensor.view(torch.int16).numpy(force=True).view(DType.BFLOAT16.numpy)
        return tensor.numpy(force=True)
    except (RuntimeError, TypeError) as error:
        advice = "pass a dense tensor of a dtype that the plan takes"
        raise refusal(field, tensor, advice, f" of {tensor.dtype} that NumPy cannot share ({error})") from None


def _is_tracing(torch: Any) -> bool:
    if torch.jit.is_tracing():
        return True
    keys = torch._C._TorchDispatchModeKey
    return any(torch._C._get_dispatch_mode(key) is not None for key in (keys.PROXY, keys.FAKE))


def has_memory(tensor: Any, address: int) -> bool:
    """`address` is the PyTorch tensor's `data_ptr()`. If its storage has no memory, that is only its offset from 0."""
    return address != tensor.storage_offset() * tensor.itemsize


def to_torch(array: np.ndarray) -> Any:
    torch = sys.modules["torch"]
    if array.dtype == DType.BFLOAT16.numpy:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def mark_written(out: Collection[Any]) -> None:
    """Tells autograd that tensors have changed, so that it refuses to compute a gradient from their old values."""
    for tensor in filter(is_torch, out):
        sys.modules["torch"].autograd.graph.increment_version(tensor)


class _Exporter:
    """Passes a DLPack tensor on to NumPy. It relabels bfloat16, which NumPy refuses, as uint16."""

    def __init__(self, tensor: Any) -> None:
        self._tensor, self.is_bfloat16 = tensor, False
        self.__dlpack_device__ = tensor.__dlpack_device__

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._tensor.__dlpack__(**options)
        name = _capsule_name(capsule)
        code = ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + _DLPACK_TYPE_CODE_OFFSETS[name])
        if code.value == _DLPACK_BFLOAT:
            code.value, self.is_bfloat16 = _DLPACK_UINT, True
        return capsule


def to_nhwc(array: Any) -> Any:
    """A view with the channels as the last axis. `to_nchw` is its inverse."""
    return array.transpose((0, *range(2, array.ndim), 1))


def to_nchw(array: Any) -> Any:
    return array.transpose((0, array.ndim - 1, *range(1, array.ndim - 1)))


def planar_to_nhwc(arrays: Mapping[str, Any], tensors: Mapping[str, Descriptor]) -> dict[str, Any]:
    """The arrays as `Plan.channels_last` takes them. `tensors` describes them as the original plan does."""
    return {name: to_nhwc(array) if tensors[name].is_planar else array for name, array in arrays.items()}


def is_channels_last(array: Any) -> bool:
    """Whether a NumPy or pyopencl array has the order of PyTorch's `channels_last`, and is not also in C order."""
    return array.ndim >= 4 and not array.flags.c_contiguous and to_nhwc(array).flags.c_contiguous


def runs_channels_last(inputs: Mapping[str, Any], tensors: Mapping[str, Descriptor]) -> bool:
    """Whether a run's planar results come back channels last. The first of the plan's planar inputs decides."""
    first = next((name for name, tensor in tensors.items() if tensor.is_planar), None)
    return first is not None and first in inputs and is_channels_last(inputs[first])


def name_out(out: Any, outputs: Collection[str]) -> Mapping[str, Any]:
    """The caller's `out` by the names of the outputs."""
    if out is None:
        return {}
    if not isinstance(out, Mapping):
        if len(outputs) != 1:
            message = f"The plan has {len(outputs)} outputs, so out must be a dict with keys from {list(outputs)}"
            raise Invalid.at("out", "wrong_type", message)
        return dict.fromkeys(outputs, out)
    if unknown := [name for name in out if name not in outputs]:
        raise Invalid.at("out", "unknown_field", f"out has the key {unknown[0]!r}, but the outputs are {list(outputs)}")
    return out


def out_field(name: str, outputs: Collection[str]) -> str:
    return "out" if len(outputs) == 1 else f"out.{name}"


def check_form(field: str, array: Any, result: Descriptor, channels_last: bool) -> None:
    """Raises `Invalid` unless a NumPy or pyopencl `out` has the result's shape, dtype and memory order."""
    if array.shape != result.shape:
        message = f"{field} has the shape {list(array.shape)}, but the result has {list(result.shape)}"
        raise Invalid.at(field, "shape_mismatch", message)
    if array.dtype != result.dtype.numpy:
        raise Invalid.at(field, "dtype_mismatch", f"{field} is {array.dtype}, but the result is {result.dtype}")
    moved = channels_last and result.is_planar
    if not (to_nhwc(array) if moved else array).flags.c_contiguous:
        order = "channels last, as the input is" if moved else "contiguous in C order"
        raise Invalid.at(field, "layout_mismatch", f"{field} has the wrong memory order; it must be {order}")


def overlap(field: str, other: str) -> Invalid:
    message = f"{field} overlaps {other}; an output must lie exactly on an input, or apart from all other arrays"
    return Invalid.at(field, "overlapping_memory", message)


def checked_targets(
    out: Mapping[str, Any], results: Mapping[str, Descriptor], channels_last: bool, inputs: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """NumPy views of `out`, once it is sure that each of them may be written."""
    targets = {}
    for name, value in out.items():
        field = out_field(name, results)
        targets[name] = array = required_view(value, field)
        check_form(field, array, results[name], channels_last)
        if not array.flags.writeable or (is_torch(value) and value.is_neg()):  # The view of that tensor is a copy.
            raise Invalid.at(field, "read_only", f"{field} is read-only")
        for source, given in inputs.items():
            if np.shares_memory(array, given) and not _is_same_memory(array, given):
                raise overlap(field, f"part of {source}")
    for one, other in combinations(targets, 2):
        if np.may_share_memory(targets[one], targets[other]):
            raise overlap(out_field(one, results), out_field(other, results))
    return targets


def _is_same_memory(target: np.ndarray, given: np.ndarray) -> bool:
    is_dense = given.flags.c_contiguous or is_channels_last(given)
    return is_dense and address_of(target) == address_of(given) and target.nbytes == given.nbytes


def deliver(result: np.ndarray, target: np.ndarray | None, channels_last: bool) -> np.ndarray:
    """The result in the caller's array if there is one, and otherwise in the memory order that the caller expects."""
    if target is None:
        return to_nchw(np.ascontiguousarray(to_nhwc(result))) if channels_last else result
    if address_of(target) != address_of(result):
        target[...] = result
    return target
