"""A case: a request whose values are made on demand, and the check of its result."""

import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from normserve.operators import OPERATORS
from normserve.operators.accuracy import grade
from normserve.tensors import Descriptor, DType, Layout

F32, F16, BF16, F64 = DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16, DType.FLOAT64
NCHW, NHWC = Layout.NCHW, Layout.NHWC

BATCH, FUSE, LRN = "batch_normalization", "fuse_batch_normalization", "local_response_normalization"
INSTANCE, GROUP, LAYER = "instance_normalization", "group_normalization", "layer_normalization"
RMS, L2 = "rms_normalization", "l2_normalization"
FAMILIES = {BATCH: "affine", FUSE: "affine", "activation": "affine", LRN: "window"}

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
    """`tensors` maps each slot to its shape and a filler, which takes a generator and the shape. The data is first."""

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

    @property
    def shape(self):
        return next(iter(self.tensors.values()))[0]

    @property
    def size(self):
        return math.prod(self.shape)

    @cached_property
    def id(self):
        """Starts with the kernel family, for `-k affine`, `-k window` or `-k statistics`."""
        family, shape = FAMILIES.get(self.operator, "statistics"), "x".join(map(str, self.shape))
        return (
            f"{family}-{self.dtype}-{self.operator.removesuffix('_normalization')}-{self.label}-{self.layout}-{shape}"
        )

    @cached_property
    def model(self):
        return OPERATORS[self.operator].model_validate(self.attributes)

    def values(self):
        """The arrays by slot, the same at each call."""
        rng = np.random.default_rng(zlib.crc32(self.id.encode()))
        dtypes = [self.dtype] + [self.parameter_dtype or self.dtype.compute] * (len(self.tensors) - 1)
        return {
            slot: dtype.round(np.array(fill(rng, shape), np.float64, order="C").reshape(shape))
            for (slot, (shape, fill)), dtype in zip(self.tensors.items(), dtypes, strict=True)
        }

    def descriptors(self, values):
        return {slot: Descriptor.of(array, self.layout if slot == "input" else NCHW) for slot, array in values.items()}

    def request(self, values, *, data=True):
        """The body of a one-call run or, without data, of a validate or configure. It may hold NaN."""
        body = dict(self.attributes)
        for slot, descriptor in self.descriptors(values).items():
            body[slot] = {"shape": list(descriptor.shape), "dtype": descriptor.dtype.value}
            if data:
                body[slot]["data"] = values[slot].astype(np.float64).ravel().tolist()
            if slot == "input":
                body[slot]["layout"] = self.layout.value
        return body

    def check(self, values, outputs):
        """Asserts that `outputs`, arrays by name, are right for `values`."""
        references = self.model.reference(values, self.layout)
        assert outputs.keys() == references.keys()
        for name, reference in references.items():
            result, dtype = outputs[name], self.dtype.compute if name == "fused_bias" else self.dtype
            assert (result.shape, result.dtype) == (reference.shape, dtype.numpy)
            if self.tolerance == 0:
                reference = dtype.round(reference).astype(np.float64)
            tolerance = 1e-9 if self.dtype is F64 else self.tolerance  # a step in float32 would show
            found = grade(result, reference, self.model.shift(values, self.layout), tolerance)
            assert found.passed, _report(name, found, result, reference, values)
        for name, expected in self.published.items():
            actual = outputs[name].astype(np.float64).ravel()
            np.testing.assert_allclose(actual, np.ravel(expected).astype(np.float64), *self.published_within)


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
    offered = [slot.name for slot in OPERATORS[operator].slots[1:]]
    parameters = {slot: (parameter_shape, uniform(-2, 2)) for slot in offered if slots is None or slot in slots}
    label += "".join(f"-{name}{attributes[name]}" for name in ("axis", "groups") if name in attributes)
    attributes = attributes if operator == L2 else {"epsilon": 1e-5, **attributes}
    tensors = {"input": (shape, fill or normal(0.5, 2)), **parameters}
    return Case(label, operator, attributes, tensors, dtype, layout, **options or {})
