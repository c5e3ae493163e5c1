"""One piece of work, told three ways: as our operator, as an ONNX graph and as a PyTorch call."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace

import numpy as np

from normserve.operators import OPERATORS
from normserve.tensors import Descriptor, DType, Layout, Quantization

EPSILON = 1e-5


@dataclass
class Job:
    operator: str
    attributes: dict
    shape: tuple
    """Channels first, whatever the layout."""
    onnx: list
    """(operator, inputs, attributes) on channels-first data. `x` is the input, and `_` the last node's output.

    With a residual, that is `residual`, and the first node's last output is the sum.
    """
    torch: Callable
    """Takes `torch.nn.functional`, the input and the parameters by name."""
    parameters: dict = field(default_factory=dict)
    constants: dict = field(default_factory=dict)
    """What only the ONNX graph needs."""
    dtype: DType = DType.FLOAT32
    layout: Layout = Layout.NCHW
    quantization: Quantization | None = None
    residual: bool = False
    in_place: bool = False
    """Whether it is timed in place too."""
    pointwise: bool = False
    """Whether NHWC data can be given to the graph as `[positions, channels]`, which spares it two transposes."""

    @property
    def model(self):
        return OPERATORS[self.operator](**self.attributes)

    @property
    def stored_shape(self):
        return self.shape if self.layout is Layout.NCHW else (self.shape[0], *self.shape[2:], self.shape[1])

    @property
    def inputs(self):
        """The descriptors of the streamed tensors, by slot."""
        data = Descriptor(self.stored_shape, self.dtype, self.layout, self.quantization)
        return dict.fromkeys(["input", "residual"][: 1 + self.residual], data)

    @property
    def outputs(self):
        return self.model.infer_outputs(self.inputs)

    def function(self, client):
        """Our public call, which takes the arrays of `inputs`."""
        inputs = {slot: tensor.to_json() for slot, tensor in self.inputs.items()}
        return client.function(client.configure(self.operator, **inputs, **self.parameters, **self.attributes))

    @property
    def label(self):
        result = self.outputs["output"].dtype
        return f"{'×'.join(map(str, self.shape))} {self.layout} {self.dtype}" + f" to {result}" * (result != self.dtype)


def vectors(length, *names):
    rng = np.random.default_rng(length)
    ranges = {"var": (0.5, 2), "gamma": (0.5, 1.5)}
    return {name: rng.uniform(*ranges.get(name, (-1, 1)), length).astype(np.float32) for name in names}


def batch_norm(shape, relu=False, **how):
    def torch(f, x, mean, var, gamma, beta):
        y = f.batch_norm(x, mean, var, gamma, beta, eps=EPSILON)
        return y.relu_() if relu else y

    nodes = [("BatchNormalization", "x gamma beta mean var", {"epsilon": EPSILON})] + [("Relu", "_", {})] * relu
    attributes = {"epsilon": EPSILON, "activation": "relu" if relu else None}
    parameters = vectors(shape[1], "mean", "var", "gamma", "beta")
    return Job("batch_normalization", attributes, shape, nodes, torch, parameters, in_place=True, pointwise=True, **how)


def lrn(shape, window, beta, size=5, alpha=0.1, **how):
    attributes = {"type": window, "size": size, "alpha": alpha, "beta": beta}
    if window == "cross_map":
        nodes = [("LRN", "x", {"size": size, "alpha": alpha, "beta": beta, "bias": 1.0})]
        torch = lambda f, x: f.local_response_norm(x, size, alpha, beta)  # noqa: E731
        return Job("local_response_normalization", attributes, shape, nodes, torch, **how)

    # Neither ONNX nor PyTorch has these windows, so they are built from a pooling, as their users do.
    kernel = [size if window == "in_map_2d" else 1, size]
    pads = [extent // 2 for extent in kernel]
    nodes = [
        ("Mul", "x x", {}),
        ("AveragePool", "_", {"kernel_shape": kernel, "pads": pads * 2, "count_include_pad": 1}),
        *[(name, inputs, {}) for name, inputs in (("Mul", "_ alpha"), ("Add", "_ one"), ("Pow", "_ power"))],
        ("Mul", "x _", {}),
    ]

    def torch(f, x):
        return f.avg_pool2d(x * x, kernel, 1, pads).mul_(alpha).add_(1).pow_(-beta).mul_(x)

    constants = {name: np.float32(value) for name, value in {"alpha": alpha, "one": 1, "power": -beta}.items()}
    return Job("local_response_normalization", attributes, shape, nodes, torch, constants=constants, **how)


def layer_norm(shape, **how):
    nodes = [("LayerNormalization", "x gamma beta", {"epsilon": EPSILON})]
    torch = lambda f, x, gamma, beta: f.layer_norm(x, shape[-1:], gamma, beta, EPSILON)  # noqa: E731
    parameters = vectors(shape[-1], "gamma", "beta")
    return Job("layer_normalization", {"epsilon": EPSILON}, shape, nodes, torch, parameters, **how)


def rms_norm(shape, **how):
    nodes = [("RMSNormalization", "x gamma", {"epsilon": EPSILON})]
    torch = lambda f, x, gamma: f.rms_norm(x, shape[-1:], gamma, EPSILON)  # noqa: E731
    return Job("rms_normalization", {"epsilon": EPSILON}, shape, nodes, torch, vectors(shape[-1], "gamma"), **how)


def group_norm(shape, groups=32, silu=False, **how):
    def torch(f, x, gamma, beta):
        y = f.group_norm(x, groups, gamma, beta, EPSILON)
        return f.silu(y, inplace=True) if silu else y

    nodes = [("GroupNormalization", "x gamma beta", {"epsilon": EPSILON, "num_groups": groups})]
    nodes += [("Sigmoid", "_", {}), ("Mul", "y0 _", {})] * silu
    attributes = {"epsilon": EPSILON, "groups": groups, "activation": "swish" if silu else None}
    return Job("group_normalization", attributes, shape, nodes, torch, vectors(shape[1], "gamma", "beta"), **how)


def instance_norm(shape, **how):
    nodes = [("InstanceNormalization", "x gamma beta", {"epsilon": EPSILON})]
    torch = lambda f, x, gamma, beta: f.instance_norm(x, weight=gamma, bias=beta, eps=EPSILON)  # noqa: E731
    parameters = vectors(shape[1], "gamma", "beta")
    return Job("instance_normalization", {"epsilon": EPSILON}, shape, nodes, torch, parameters, **how)


def l2_norm(shape, axis=-1, **how):
    nodes = [("LpNormalization", "x", {"axis": axis, "p": 2})]
    return Job("l2_normalization", {"axis": axis}, shape, nodes, lambda f, x: f.normalize(x, dim=axis), **how)


ACTIVATIONS = {
    "elu": ("Elu", "elu"),
    "soft_relu": ("Softplus", "softplus"),
    "logistic": ("Sigmoid", "sigmoid"),
    "tanh": ("Tanh", "tanh"),
    "swish": ("Sigmoid", "silu"),
    "gelu": ("Gelu", "gelu"),
}


def activation(shape, name, **how):
    node, call = ACTIVATIONS[name]
    nodes = [(node, "x", {})] + [("Mul", "x _", {})] * (name == "swish")
    return Job("activation", {"activation": name}, shape, nodes, lambda f, x: getattr(f, call)(x), **how)


def with_residual(job):
    """Layer or RMS norm of a sum. ONNX Runtime has a fused node for that."""
    ((operator, inputs, attributes),) = job.onnx
    fused = "SkipLayerNormalization" if operator == "LayerNormalization" else "SkipSimplifiedLayerNormalization"
    nodes = [(fused, inputs.replace("x", "x residual"), attributes | {"domain": "com.microsoft"})]

    def torch(f, x, residual, **parameters):
        total = x + residual
        return job.torch(f, total, **parameters), total

    return replace(job, onnx=nodes, torch=torch, residual=True, in_place=True)


def quantized(job):
    """From int8 to int8, in the form of ONNX that quantizers write, and that the peers fuse where they can."""
    steps = Quantization(1 / 32, -3)
    attributes = job.attributes | {"output_quantization": asdict(steps)}
    nodes = [(name, inputs.replace("x", "y0"), rest) for name, inputs, rest in job.onnx]
    nodes = [("DequantizeLinear", "x scale zero", {}), *nodes, ("QuantizeLinear", "_ scale zero", {})]
    constants = {"scale": np.float32(steps.scale), "zero": np.int8(steps.zero_point)}

    def torch(f, x, **parameters):
        y = job.torch(f, x.float().sub_(steps.zero_point).mul_(steps.scale), **parameters)
        return y.div_(steps.scale).round_().add_(steps.zero_point).clamp_(-128, 127).to(x.dtype)

    changes = {"attributes": attributes, "onnx": nodes, "torch": torch, "constants": constants}
    return replace(job, dtype=DType.INT8, quantization=steps, **changes)


def image(shape, output_dtype):
    """From uint8 NHWC to NCHW, with ImageNet's statistics. The peers get them as one scale and one shift."""
    mean, std = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
    constants = {"scale": (1 / (255 * std)).reshape(3, 1, 1), "shift": (-mean / std).reshape(3, 1, 1)}
    casts = {DType.FLOAT32: 1, DType.FLOAT16: 10}  # onnx.TensorProto's numbers
    nodes = [("Cast", "x", {"to": 1}), ("Mul", "_ scale", {}), ("Add", "_ shift", {})]
    nodes += [("Cast", "_", {"to": casts[output_dtype]})] * (output_dtype is not DType.FLOAT32)

    def torch(f, x, mean, std):
        y = x.new_empty(x.shape, dtype=getattr(f.torch, output_dtype)).copy_(x)
        return y.mul_((1 / (255 * std)).view(3, 1, 1).to(y.dtype)).sub_((mean / std).view(3, 1, 1).to(y.dtype))

    attributes = {"rescale": 1 / 255, "output_layout": "NCHW", "output_dtype": output_dtype}
    parameters = {"mean": mean, "std": std}
    return Job("image_normalization", attributes, shape, nodes, torch, parameters, constants, DType.UINT8, Layout.NHWC)


def aligned(shape, dtype):
    """On a cache line, as the service's buffers and the peers' own are."""
    nbytes = math.prod(shape) * dtype.itemsize
    memory = np.empty(nbytes + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:nbytes].view(dtype.numpy).reshape(shape)


def noise(shape, dtype, seed=0):
    """Normal floats or uniform integers. A prime number of them repeats, since drawing gigabytes would take long."""
    data, rng = aligned(shape, dtype), np.random.default_rng(seed)
    count = min(data.size, 100_003)
    drawn = rng.integers(256, size=count) if dtype.is_integer else rng.standard_normal(count, np.float32)
    drawn = drawn.astype(dtype.numpy)
    whole = data.size - data.size % drawn.size
    data.reshape(-1)[:whole].reshape(-1, drawn.size)[:] = drawn
    data.reshape(-1)[whole:] = drawn[: data.size - whole]
    return data


def inputs_of(job):
    return [noise(tensor.shape, tensor.dtype, seed) for seed, tensor in enumerate(job.inputs.values())]


def empty_outputs(job):
    return [aligned(tensor.shape, tensor.dtype) for tensor in job.outputs.values()]
