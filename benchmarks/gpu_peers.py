"""PyTorch, torch.compile and cuDNN on a CUDA device, timed by the wall clock."""

import ctypes
import sys
from functools import partial

from benchmarks.gpu_cases import STEP
from benchmarks.timing import in_bursts
from normserve.tensors import DType, Layout, raw_bytes

try:
    import torch
    from torch.nn import functional
except ImportError:
    torch = None

NAMES = "PyTorch", "torch.compile", "cuDNN"


def available():
    return torch is not None and torch.version.cuda is not None and torch.cuda.is_available()


def versions():
    return f", PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}" if available() else ""


def contenders(case, streamed, results, compiled):
    """Callables that time themselves. Each has first given our results, within what half-precision weights allow."""
    if not available():
        return {}
    output_layout = getattr(case.operator, "output_layout", case.layout)
    inputs = [_on_gpu(array, case.layout) for array in streamed.values()]
    expected = [_on_gpu(array, output_layout) for array in results.values()]
    eager = _function(case)
    calls = {"PyTorch": partial(eager, *inputs)}
    if compiled:
        torch.compiler.reset()
        calls["torch.compile"] = partial(torch.compile(eager, dynamic=False), *inputs)
    if getattr(case.operator, "type", None) == "cross_map":
        calls["cuDNN"] = _cudnn_lrn(case.operator, *inputs)
    within = {DType.INT8: 1, DType.BFLOAT16: 5e-2}.get(case.dtype, 1e-2)
    for name, call in list(calls.items()):
        try:
            torch.testing.assert_close(call(), expected, rtol=1e-2, atol=within)
        except AssertionError:
            if name == "PyTorch":  # It comes first, and vouches for the whole of our result.
                raise
            print(f"{name} is left out: wrong result for {' '.join(case.cells)}", file=sys.stderr)
            del calls[name]
    return {name: in_bursts(call, torch.cuda.synchronize) for name, call in calls.items()}


def _on_gpu(array, layout):
    """With channels as the second axis, wherever they lie in memory."""
    tensor = torch.from_numpy(raw_bytes(array)).cuda().view(getattr(torch, array.dtype.name)).view(array.shape)
    return tensor.movedim(-1, 1) if layout is Layout.NHWC else tensor


def _function(case):
    """From the streamed tensors to the list of results."""
    op = case.operator
    # Batch and instance norm take float32 parameters beside float16 data; the others need the data's type.
    wide = case.dtype.is_integer or op.operator in ("batch_normalization", "instance_normalization")
    kind = torch.float32 if wide else getattr(torch, case.dtype)
    tensors = {slot: torch.from_numpy(value).to("cuda", kind) for slot, value in case.parameters.items()}
    mean, var, std, gamma, beta = map(tensors.get, ("mean", "var", "std", "gamma", "beta"))
    output_dtype = getattr(torch, op.infer_outputs(case.tensors)["output"].dtype)

    def image(x):
        y = (x * op.rescale - mean[:, None, None]) / std[:, None, None]
        return y.to(output_dtype).contiguous()

    def lrn(x):
        if op.type == "cross_map":
            return functional.local_response_norm(x, op.size, op.alpha, op.beta, op.kappa)
        height = op.size if op.type == "in_map_2d" else 1
        mean_square = functional.avg_pool2d(x * x, (height, op.size), 1, (height // 2, op.size // 2))
        return x / (op.kappa + op.alpha * mean_square) ** op.beta

    formula = {
        "activation": functional.gelu,
        "image_normalization": image,
        "batch_normalization": lambda x: functional.batch_norm(x, mean, var, gamma, beta, eps=op.epsilon).relu_(),
        "local_response_normalization": lrn,
        "layer_normalization": lambda x: functional.layer_norm(x, x.shape[1:], gamma, beta, op.epsilon),
        "rms_normalization": lambda x: functional.rms_norm(x, x.shape[1:], gamma, op.epsilon),
        "l2_normalization": lambda x: functional.normalize(x, dim=op.axis),
        "instance_normalization": lambda x: functional.instance_norm(x, weight=gamma, bias=beta, eps=op.epsilon),
        "group_normalization": lambda x: functional.group_norm(x, op.groups, gamma, beta, op.epsilon),
    }[op.operator]

    def added(x, residual):
        total = x + residual
        return [formula(total), total]

    def quantized(x):
        return [(formula(x * STEP) / STEP).round().clamp(-128, 127).to(output_dtype)]

    return added if case.residual else quantized if case.dtype is DType.INT8 else lambda x: [formula(x)]


def _cudnn_lrn(op, x):
    """PyTorch has no call for it, but has loaded the library."""
    library = ctypes.CDLL(f"libcudnn.so.{torch.backends.cudnn.version() // 10000}")

    def call(name, *arguments):
        if status := getattr(library, f"cudnn{name}")(*arguments):
            raise RuntimeError(f"cudnn{name} gave status {status}")

    handle, tensor, window = (ctypes.c_void_p() for _ in range(3))
    call("Create", ctypes.byref(handle))
    call("CreateTensorDescriptor", ctypes.byref(tensor))
    call("SetTensor4dDescriptorEx", tensor, {torch.float32: 0, torch.float16: 2}[x.dtype], *x.shape, *x.stride())
    call("CreateLRNDescriptor", ctypes.byref(window))
    call("SetLRNDescriptor", window, op.size, *map(ctypes.c_double, (op.alpha, op.beta, op.kappa)))
    y = torch.empty_like(x)
    one, zero = (ctypes.byref(ctypes.c_float(value)) for value in (1, 0))

    def forward():
        source, target = (ctypes.c_void_p(each.data_ptr()) for each in (x, y))
        call("LRNCrossChannelForward", handle, window, 0, one, tensor, source, zero, tensor, target)
        return [y]

    return forward
