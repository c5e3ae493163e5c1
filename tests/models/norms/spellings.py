"""The ways in which exporters write a norm. A `Spelling` combines choices, which a test can list or draw at random."""

from dataclasses import dataclass

import numpy as np
from onnx import helper, numpy_helper

from tests.models.onnx.models import Net


def along(n, op_type, x, axes, **attributes):
    if n.opset >= (13 if op_type in ("ReduceSum", "Squeeze", "Unsqueeze") else 18):
        return n.node(op_type, x, np.array(axes, np.int64), **attributes)
    return n.node(op_type, x, axes=list(axes), **attributes)


@dataclass(frozen=True)
class Spelling:
    centre: str | None = "two passes"
    square: str = "Pow"
    mean: str = "ReduceMean"
    epsilon_as: str = "added"
    divide: str = "Div"
    keepdims: bool = True
    casts: bool = False
    affine: str | None = "after"

    @property
    def kinds(self):
        if self.mean == "sum alone":
            return {"l2"}
        return {"layer", "instance", "batch"} if self.centre else {"rms"}

    def write(self, n, x, shape, axes=(-1,), epsilon=1e-5):
        wide = np.dtype(np.float32) if self.casts else n.dtype
        count = int(np.prod([shape[axis] for axis in axes]))

        def number(value):
            return np.array(value, wide)

        def reduce(value, mean=self.mean):
            kind = "ReduceMean" if mean == "ReduceMean" else "ReduceSum"
            total = along(n, kind, value, axes, keepdims=int(self.keepdims))
            total = total if self.keepdims else along(n, "Unsqueeze", total, axes)
            if mean == "sum over count":
                return n.Div(total, number(count))
            return n.Mul(number(1 / count), total) if mean == "sum times inverse" else total

        def square(value):
            return n.Pow(value, number(2)) if self.square == "Pow" else n.Mul(value, value)

        x = n.Cast(x, to=helper.np_dtype_to_tensor_dtype(wide)) if self.casts else x
        mean = self.centre and reduce(x, "ReduceMean" if self.mean == "sum alone" else self.mean)
        deviation = n.Sub(x, mean) if self.centre else x
        one_pass = self.centre == "one pass" and self.mean != "sum alone"
        var = n.Relu(n.Sub(reduce(square(x)), square(mean))) if one_pass else reduce(square(deviation))
        if self.epsilon_as in ("added", "floor"):
            var = n.node("Add" if self.epsilon_as == "added" else "Max", var, number(epsilon))
        outside = {"added to root": "Add", "floor of root": "Max"}.get(self.epsilon_as)
        if self.divide == "power" and not outside:
            root, inverse = None, n.Pow(var, number(-0.5))
        else:
            root = n.Pow(var, number(0.5)) if self.divide == "power" else n.Sqrt(var)
            root = n.node(outside, root, number(epsilon)) if outside else root
            inverse = None
            if self.divide in ("Reciprocal", "one over"):
                inverse = n.Reciprocal(root) if self.divide == "Reciprocal" else n.Div(number(1), root)

        extents = [extent if axis in axes or axis - len(shape) in axes else 1 for axis, extent in enumerate(shape)]
        gamma, beta = (1 + n.normal(*extents) / 8).astype(n.dtype), (n.normal(*extents) / 8).astype(n.dtype)
        affine = self.affine
        if affine == "in the scale" and inverse:  # as Keras and Flax do
            inverse, affine = n.Mul(inverse, gamma.astype(wide)), None
        y = n.Mul(deviation, inverse) if inverse else n.Div(deviation, root)
        y = n.Cast(y, to=helper.np_dtype_to_tensor_dtype(n.dtype)) if self.casts else y
        return n.Add(n.Mul(gamma, y), beta) if affine else y


CHOICES = {
    "centre": ("two passes", "one pass", None),
    "square": ("Pow", "Mul"),
    "mean": ("ReduceMean", "sum over count", "sum times inverse", "sum alone"),
    "epsilon_as": ("added", "floor", "added to root", "floor of root"),
    "divide": ("Div", "Reciprocal", "one over", "power"),
    "keepdims": (True, False),
    "casts": (False, True),
    "affine": ("after", "in the scale", None),
}

WIDTH = 32
SHAPE = (2, 6, WIDTH)


def _gamma(n, width=WIDTH):
    return n.floats(1 + n.normal(width) / 8)


def _affine(n, width=WIDTH):
    return _gamma(n, width), n.floats(n.normal(width) / 8)


def keras_layer_norm(n, x):
    mean = along(n, "ReduceMean", x, [-1])
    deviation = n.Sub(x, mean)
    var = along(n, "ReduceMean", n.Mul(deviation, deviation), [-1])
    gamma, beta = _affine(n)
    scale = n.Mul(n.Reciprocal(n.Sqrt(n.Add(var, n.floats(1e-3)))), gamma)
    return n.Add(n.Mul(x, scale), n.Sub(beta, n.Mul(mean, scale)))


def layer_norm_as_batch_norm(n, x):
    """TensorFlow's fused layer norm, as tf2onnx writes it."""
    rows = n.Reshape(x, np.array([1, 12, WIDTH, 1]))
    mean = along(n, "ReduceMean", rows, [0, 2, 3])
    squares = along(n, "ReduceSumSquare", n.Sub(rows, mean), [0, 2, 3], keepdims=0)
    statistics = along(n, "Squeeze", mean, [0, 2, 3]), n.Div(squares, n.floats(WIDTH))
    y = n.BatchNormalization(rows, n.floats(np.ones(12)), n.floats(np.zeros(12)), *statistics, epsilon=1e-3)
    return n.Reshape(y, np.array([2, 6, WIDTH]))


def torch_normalize(n, x):
    length = n.Clip(along(n, "ReduceL2", x, [-1]), n.floats(1e-12 if n.dtype == np.float32 else 1e-7))
    return n.Div(x, n.Expand(length, n.Shape(x)))


def torch_group_norm(n, x):
    rows = n.InstanceNormalization(n.Reshape(x, np.array([0, 2, -1])), n.floats([1, 1]), n.floats([0, 0]))
    return n.Mul(n.Reshape(rows, n.Shape(x)), _gamma(n, 6)[:, None])


def torch_std(n, x):
    """(x − x.mean()) / (x.std() + epsilon), where the deviation is unbiased and its count comes from the shape."""
    deviation = n.Sub(x, along(n, "ReduceMean", x, [-1]))
    count = n.Cast(
        n.ReduceProd(n.Gather(n.Shape(x), np.array([-1])), keepdims=0), to=n.info("").type.tensor_type.elem_type
    )
    again = n.Sub(x, along(n, "ReduceMean", x, [-1]))
    var = n.Div(n.Mul(along(n, "ReduceMean", n.Mul(again, again), [-1]), count), n.Sub(count, n.floats(1)))
    return n.Div(deviation, n.Add(n.Sqrt(var), n.floats(1e-6)))


def flax_layer_norm(n, x):
    """Flax's layer norm: a one-pass variance from sums, with reshapes in place of keepdims."""

    def mean(value):
        return n.Div(along(n, "ReduceSum", value, [2], keepdims=0), n.floats(WIDTH))

    def column(value):
        return n.Reshape(value, np.array([2, 6, 1]))

    centre = mean(x)
    var = n.Max(n.floats(0), n.Sub(mean(n.Mul(x, x)), n.Mul(centre, centre)))
    gamma, beta = _affine(n)
    scale = n.Mul(n.Div(n.floats(1), n.Sqrt(n.Add(column(var), n.floats(1e-6)))), gamma)
    return n.Add(n.Mul(n.Sub(x, column(centre)), scale), beta)


def jax_variance(n, x):
    """jnp.var, which selects NaN for no elements, and Flax's deviation, which selects 0 for a constant row."""
    flat = n.Equal(along(n, "ReduceMin", x, [2]), along(n, "ReduceMax", x, [2]))
    deviation = n.Where(flat, n.floats(0), n.Sub(x, along(n, "ReduceMean", x, [2])))
    count = n.Sub(n.floats(WIDTH), n.floats(0))
    var = n.Div(along(n, "ReduceSumSquare", deviation, [2]), count)
    var = n.Where(n.Greater(count, n.floats(0)), var, n.floats(np.nan))
    return n.Mul(deviation, n.Div(n.floats(1), n.Sqrt(n.Add(var, n.floats(1e-5)))))


def tensorflow_norm(n, x):
    """x / (tf.norm(x) + epsilon), where a Where around the root has become arithmetic."""
    total = along(n, "ReduceSum", n.Mul(x, x), [-1])
    zero, to = n.Equal(total, n.floats(0)), helper.np_dtype_to_tensor_dtype(n.dtype)
    root = n.Mul(n.Sqrt(n.Max(total, n.floats(1.2e-38))), n.Cast(n.Not(zero), to=to))
    return n.Div(x, n.Add(n.Add(n.Mul(n.Cast(zero, to=to), n.floats(0)), root), n.floats(1e-6)))


def paddle_layer_norm(n, x):
    """PaddlePaddle's layer norm, whose constants are Constant nodes that hold vectors of one element."""

    def constant(value):
        return n.Constant(value=numpy_helper.from_array(n.floats(value)))

    deviation = n.Sub(x, along(n, "ReduceMean", x, [-1]))
    var = along(n, "ReduceMean", n.Pow(deviation, constant([2])), [-1])
    gamma, beta = map(constant, _affine(n))
    return n.Add(n.Mul(n.Div(deviation, n.Sqrt(n.Add(var, constant([1e-5])))), gamma), beta)


def transposed(n, x):
    y = Spelling().write(n, n.Transpose(x, perm=[0, 2, 1]), (2, WIDTH, 6), axes=(1,))
    return n.Transpose(y, perm=[0, 2, 1])


def _fused(op_type, parameters, output=0):
    def write(n, x):
        outputs = n.node(op_type, x, n.Neg(n.Mul(x, n.floats(0.5))), *parameters(n), outputs=4, domain="com.microsoft")
        n.nodes[-1].output[1:3] = ["", ""]
        n.nodes[-1].attribute.append(helper.make_attribute("epsilon", 1e-5))
        return n.Mul(outputs[0], n.Sign(outputs[3])) if output else outputs[0]

    return write


NORMS = {
    "nodes": (14, "layer", lambda n, x: Spelling().write(n, x, SHAPE)),
    "llama": (14, "rms", lambda n, x: Spelling(None, divide="one over", casts=True).write(n, x, SHAPE)),
    "opset 9": (9, "layer", lambda n, x: Spelling().write(n, x, SHAPE, axes=(2,))),
    "keras": (13, "layer", keras_layer_norm),
    "tf2onnx": (15, "layer", layer_norm_as_batch_norm),
    "flax": (21, "layer", flax_layer_norm),
    "jax": (21, "layer", jax_variance),
    "tensorflow norm": (15, "l2", tensorflow_norm),
    "paddle": (12, "layer", paddle_layer_norm),
    "torch normalize": (18, "l2", torch_normalize),
    "torch group norm": (14, "group", torch_group_norm),
    "torch std": (14, "layer", torch_std),
    "transposed": (14, "layer", transposed),
    "LayerNormalization": (17, "layer", lambda n, x: n.LayerNormalization(x, *_affine(n), epsilon=1e-12)),
    "RMSNormalization": (23, "rms", lambda n, x: n.RMSNormalization(x, _gamma(n), epsilon=1e-6)),
    "InstanceNormalization": (14, "instance", lambda n, x: n.InstanceNormalization(x, *_affine(n, 6))),
    "GroupNormalization": (21, "group", lambda n, x: n.GroupNormalization(x, *_affine(n, 6), num_groups=3)),
    "LpNormalization": (14, "l2", lambda n, x: n.LpNormalization(x)),
    "MeanVarianceNormalization": (14, "layer", lambda n, x: n.MeanVarianceNormalization(x, axes=[2])),
    "ONNX Runtime's LayerNormalization": (14, "layer", lambda n, x: n.LayerNormalization(x, *_affine(n))),
    "SimplifiedLayerNormalization": (14, "rms", lambda n, x: n.SimplifiedLayerNormalization(x, _gamma(n))),
    "SkipLayerNormalization": (17, "layer", _fused("SkipLayerNormalization", lambda n: (*_affine(n), _gamma(n)))),
    "SkipSimplifiedLayerNormalization": (
        14,
        "rms",
        _fused("SkipSimplifiedLayerNormalization", lambda n: [_gamma(n)], 3),
    ),
}
"""By name: the opset, the kind of norm, and a function that writes the norm on an input of SHAPE."""


def model_of(name, dtype=np.float32):
    opset, _, write = NORMS[name]
    n = Net(opset, dtype, ir_version=10)
    return n.model(write(n, n.input(2, 6, WIDTH, name="x")), ranks=3)


def _variance(n, x, axis=-1, **attributes):
    deviation = n.Sub(x, along(n, "ReduceMean", x, [axis]))
    return along(n, "ReduceMean", n.Mul(deviation, deviation), [axis], **attributes)


def _std(n, x, axis=-1, **attributes):
    return n.Sqrt(n.Add(_variance(n, x, axis, **attributes), n.floats(1e-5)))


def _centred(n, x):
    return n.Sub(x, along(n, "ReduceMean", x, [-1]))


def _attention_scale(n, x):
    return n.Div(x, n.Sqrt(n.Cast(n.Gather(n.Shape(x), np.array(0)), to=1)))


def _moment(n, x, power):
    return n.Div(x, n.Sqrt(along(n, "ReduceMean", n.Pow(x, n.floats(power)), [-1])))


_UNUSED, _OTHER = "does not divide", "not a mean or a sum of squares"
LOOK_ALIKES = {
    "pooled deviation": (lambda n, x: n.Concat(along(n, "ReduceMean", x, [-1]), _std(n, x), axis=1), _UNUSED),
    "another tensor's deviation": (lambda n, x: n.Div(_centred(n, n.Tanh(x)), _std(n, x)), _UNUSED),
    "times the deviation": (lambda n, x: n.Mul(_centred(n, x), _std(n, x)), _UNUSED),
    "broadcast along the wrong axis": (lambda n, x: n.Div(_centred(n, x), _std(n, x, keepdims=0)), _UNUSED),
    "distance": (lambda n, x: along(n, "ReduceL2", n.Sub(x, n.normal(8)), [-1]), _UNUSED),
    "a choice that the data makes": (
        lambda n, x: n.Div(x, n.Where(n.Equal(x, n.floats(1)), n.floats(0), along(n, "ReduceL2", x, [-1]))),
        _UNUSED,
    ),
    "fourth moment": (lambda n, x: _moment(n, x, 4), _OTHER),
    "magnitude of a spectrum": (
        lambda n, x: n.Sqrt(n.Add(n.Mul(x, x), n.Pow(n.Neg(x), n.floats(2)))),
        "the root of a sum of squares",
    ),
    "attention's scale": (_attention_scale, "a dimension's size"),
    "GELU's root of 2": (lambda n, x: n.Erf(n.Div(x, n.Sqrt(n.floats(2)))), "a constant"),
}
"""Square roots that are not norms: a function that writes one on an [8, 8] input, and part of the reported reason."""
