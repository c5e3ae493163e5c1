"""A case: a request whose values are made on demand, and the check of its result."""

import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property

import numpy as np

from normserve.operators import OPERATORS
from normserve.operators.accuracy import grade
from normserve.tensors import Descriptor, DType, Layout, Quantization

F32, F16, BF16, F64 = DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16, DType.FLOAT64
U8, I8 = DType.UINT8, DType.INT8
NCHW, NHWC = Layout.NCHW, Layout.NHWC

BATCH, FUSE, LRN = "batch_normalization", "fuse_batch_normalization", "local_response_normalization"
INSTANCE, GROUP, LAYER = "instance_normalization", "group_normalization", "layer_normalization"
RMS, L2, IMAGE = "rms_normalization", "l2_normalization", "image_normalization"
FAMILIES = {BATCH: "affine", FUSE: "affine", "activation": "affine", LRN: "window", IMAGE: "image"}

ACTIVATIONS = [
    *("relu", "soft_relu", "logistic", "hard_swish", "gelu", "abs", "square", "sqrt", "identity"),
    {"function": "bounded_relu", "upper": 1.5},
    {"function": "lu_bounded_relu", "lower": -0.5, "upper": 2},
    {"function": "leaky_relu", "slope": 0.1},
    {"function": "elu", "scale": 1.67},
    {"function": "tanh", "scale": 1.7159, "slope": 0.667},
    {"function": "linear", "slope": -0.75, "offset": 0.25},
    {"function": "swish", "slope": 1.702},
]


@dataclass(frozen=True)
class Case:
    """`tensors` maps each slot to its shape and a filler, which takes a generator and the shape. The data is first.

    A filler gives real values, which are then rounded or quantized.
    """

    label: str
    operator: str
    attributes: Mapping[str, object]
    tensors: Mapping[str, tuple[tuple[int, ...], Callable]]
    dtype: DType = F32
    layout: Layout = NCHW
    parameter_dtype: DType | None = None
    tolerance: float | None = None
    """In place of the usual bound; 0 asks for the definition rounded to nearest even."""
    published: Mapping[str, object] = field(default_factory=dict)
    """Outputs that others worked out, to be met within `published_within` (relative, absolute) as well."""
    published_within: tuple[float, float] = (0, 1e-6)
    quantization: Quantization | None = None
    """That of integer data."""

    @property
    def shape(self):
        return next(iter(self.tensors.values()))[0]

    @property
    def size(self):
        return math.prod(self.shape)

    @cached_property
    def id(self):
        """Starts with the kernel family, for `-k affine`, `-k window`, `-k statistics` or `-k image`."""
        family, shape = FAMILIES.get(self.operator, "statistics"), "x".join(map(str, self.shape))
        return (
            f"{family}-{self.dtype}-{self.operator.removesuffix('_normalization')}-{self.label}-{self.layout}-{shape}"
        )

    @cached_property
    def model(self):
        return OPERATORS[self.operator].model_validate(self.attributes)

    def _descriptor(self, slot):
        shape = self.tensors[slot][0]
        if slot in ("input", "weights", "residual"):
            return Descriptor(shape, self.dtype, NCHW if slot == "weights" else self.layout, self.quantization)
        return Descriptor(shape, self.parameter_dtype or self.dtype.compute)

    def values(self):
        """The arrays by slot, the same at each call."""
        rng = np.random.default_rng(zlib.crc32(self.id.encode()))
        return {
            slot: self._descriptor(slot).from_real(np.array(fill(rng, shape), np.float64, order="C").reshape(shape))
            for slot, (shape, fill) in self.tensors.items()
        }

    def descriptors(self, values):
        return {slot: self._descriptor(slot) for slot in values}

    def real(self, values):
        """What the arrays stand for."""
        return {slot: self._descriptor(slot).to_real(array) for slot, array in values.items()}

    def request(self, values, *, data=True):
        """The body of a one-call run or, without data, of a validate or configure. It may hold NaN."""
        body = dict(self.attributes)
        for slot, descriptor in self.descriptors(values).items():
            body[slot] = {"shape": list(descriptor.shape), "dtype": descriptor.dtype.value}
            if data:
                body[slot]["data"] = values[slot].astype(np.float64).ravel().tolist()
            if slot == "input":
                body[slot]["layout"] = self.layout.value
            if descriptor.quantization:
                body[slot]["quantization"] = asdict(descriptor.quantization)
        return body

    def check(self, values, outputs):
        """Asserts that `outputs`, arrays by name, are right for `values`."""
        values = self.real(values)
        references, shifts = self.model.reference(values, self.layout), self.model.shifts(values, self.layout)
        assert outputs.keys() == references.keys()
        for name, reference in references.items():
            result, wanted = outputs[name], self._output(name, reference)
            assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype.numpy)
            tolerance = 0 if name == "sum" else self.tolerance
            if tolerance == 0:
                reference = wanted.to_real(wanted.from_real(reference)).astype(np.float64)
            tolerance = 1e-9 if self.dtype is F64 else tolerance  # a step in float32 would show
            found = grade(result, reference, shifts[name], tolerance, wanted.quantization)
            assert found.passed, _report(name, found, wanted.to_real(result), reference, values)
        for name, expected in self.published.items():
            actual = outputs[name].astype(np.float64).ravel()
            np.testing.assert_allclose(actual, np.ravel(expected).astype(np.float64), *self.published_within)

    def _output(self, name, reference):
        """What an output must be, by the manual's rules and not by the operator's own inference."""
        if name != "output":
            return Descriptor(reference.shape, self.dtype.compute if name == "fused_bias" else self.dtype)
        quantization = self.attributes.get("output_quantization")
        default = F32 if self.dtype.is_integer and not quantization else self.dtype
        dtype = DType(self.attributes.get("output_dtype", default))
        return Descriptor(reference.shape, dtype, quantization=quantization and Quantization(**quantization))

    def converting(self, dtype, scale=None, zero_point=0):
        """The same case with an output of `dtype`."""
        attributes = {**self.attributes, "output_dtype": dtype.value}
        if scale:
            attributes["output_quantization"] = {"scale": scale, "zero_point": zero_point}
        return replace(self, label=f"{self.label}-to_{dtype}", attributes=attributes)

    def quantized(self, dtype, scale, zero_point=0):
        """The same case with integer data."""
        return replace(self, dtype=dtype, quantization=Quantization(scale, zero_point))

    def with_residual(self, fill=None):
        tensors = {**self.tensors, "residual": (self.shape, fill or normal(0.25, 3))}
        return replace(self, label=f"{self.label}-residual", tensors=tensors)


def _report(name, found, result, reference, values):
    data = next(iter(values.values()))
    lines = [f"{name}: {found.wrong.sum()} of {result.size} are wrong, with errors up to {found.max_error:.3g}"]
    for flat in np.flatnonzero(found.wrong)[:8]:
        at = tuple(map(int, np.unravel_index(flat, result.shape)))
        source = f", from {float(data[at]):.9g}" if data.shape == result.shape else ""
        lines.append(f"{list(at)}: {float(result[at]):.9g} should be {reference[at]:.9g}{source}")
    return "\n".join(lines)


def uniform(low=-1, high=1):
    return lambda rng, shape: rng.uniform(low, high, shape)


def normal(mean=0, deviation=1):
    return lambda rng, shape: rng.normal(mean, deviation, shape)


def given(values):
    """A tensor of exactly these values."""
    return np.shape(values), lambda rng, shape: values


def sprinkled(specials, fill=None):
    """Ordinary values with each of `specials` in one place, the first and the last among the places."""

    def filler(rng, shape):
        values = (fill or normal())(rng, shape)
        values.flat[[0, -1, *rng.choice(values.size, len(specials))][: len(specials)]] = specials
        return values

    return filler


def arranged(shape, layout):
    """A shape that is written channels first, in `layout`."""
    return tuple(shape) if layout is NCHW else (shape[0], *shape[2:], shape[1])


def named(activation):
    if isinstance(activation, dict):
        return "_".join(map(str, activation.values()))
    return activation or "bare"


def per_channel(channels, optional, variance=(0.05, 2)):
    """mean, var and those of beta, gamma and bias that are named."""
    fills = {"mean": uniform(), "var": uniform(*variance), **dict.fromkeys(optional, uniform())}
    return {slot: ((channels,), fill) for slot, fill in fills.items()}


def batch_norm(label, shape, dtype=F32, layout=NCHW, *, fill=None, vectors=None, options=None, **attributes):
    vectors = per_channel(shape[1], ("beta", "gamma")) if vectors is None else vectors
    tensors = {"input": (arranged(shape, layout), fill or normal()), **vectors}
    return Case(label, BATCH, {"epsilon": 1e-5, **attributes}, tensors, dtype, layout, **options or {})


def lrn(label, shape, dtype=F32, layout=NCHW, *, fill=None, **attributes):
    """The default alpha is large enough that a copy of the input is far from right."""
    attributes = {"type": "cross_map", "size": 5, "alpha": 2, "beta": 0.75, **attributes}
    label = f"{label}-{attributes['type']}-size{attributes['size']}-beta{attributes['beta']}"
    return Case(label, LRN, attributes, {"input": (arranged(shape, layout), fill or normal())}, dtype, layout)


def statistical(label, operator, shape, dtype=F32, layout=NCHW, *, fill=None, slots=None, options=None, **attributes):
    """`shape` is channels first for instance and group normalization, and as it lies for the others."""
    if operator in (INSTANCE, GROUP):
        shape, parameter_shape = arranged(shape, layout), (shape[1],)
    else:
        parameter_shape = shape[attributes.get("axis", -1) :]
    offered = [slot.name for slot in OPERATORS[operator].slots if not slot.streamed]
    parameters = {slot: (parameter_shape, uniform(-2, 2)) for slot in offered if slots is None or slot in slots}
    label += "".join(f"-{name}{attributes[name]}" for name in ("axis", "groups") if name in attributes)
    attributes = attributes if operator == L2 else {"epsilon": 1e-5, **attributes}
    tensors = {"input": (shape, fill or normal(0.5, 2)), **parameters}
    return Case(label, operator, attributes, tensors, dtype, layout, **options or {})


def activation(label, shape, function, dtype=F32, *, fill=None, **options):
    tensors = {"input": (shape, fill or normal(0, 2))}
    return Case(f"{label}-{named(function)}", "activation", {"activation": function}, tensors, dtype, **options)


def image(label, shape, dtype=U8, layout=NHWC, *, fill=None, **attributes):
    """`shape` is channels first."""
    vectors = {"mean": ((shape[1],), uniform(0.3, 0.6)), "std": ((shape[1],), uniform(0.2, 0.3))}
    tensors = {"input": (arranged(shape, layout), fill or uniform(0, 255)), **vectors}
    label += f"-to_{attributes.get('output_layout', layout)}" + "-reversed" * attributes.get("reverse_channels", False)
    return Case(label, IMAGE, {"rescale": 1 / 255, **attributes}, tensors, dtype, layout)
