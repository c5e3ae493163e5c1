"""Hard cases for any tool that folds batch norms. Each gives a model, and how many norms an exact fold must leave."""

from dataclasses import dataclass

import numpy as np
from onnx import helper, numpy_helper

from tests.models.onnx.models import Net
from tests.models.onnx.parts import define_norm, either, normed, quantized, quantized_conv, wide

PADS = {"pads": [1] * 4}


@dataclass(frozen=True)
class Case:
    build: object
    left: int
    reason: str
    options: dict
    spread: float
    ranks: int | None

    def model(self):
        net = Net(**self.options)
        return net.model(self.build(net), self.ranks)

    @property
    def tolerance(self):
        return {np.float16: 5e-3, np.float64: 1e-14}.get(self.options.get("dtype"), 1e-5)


CASES = {}


def case(name, build, kept="", *, left=None, spread=1.0, ranks=None, **options):
    """Registers a case. If one batch norm must stay, `kept` is a part of the reason that the report must give.

    `left` gives another number of batch norms that stay, and `spread` the standard deviation of the test inputs.
    """
    assert name not in CASES
    CASES[name] = Case(build, int(bool(kept)) if left is None else left, kept, options, spread, ranks)


def defined(*arguments, **options):
    """A decorator that registers a function as a case under its own name."""
    return lambda build: case(build.__name__, build, *arguments, **options)


# Into the producer
for opset in (7, 9, 14, 15, 21):
    case(f"conv_opset_{opset}", lambda n: n.bn(n.stem(), 4), opset=opset)
case("conv_ir_3", lambda n: n.bn(n.stem(bias=False), 4, spatial=1), opset=7, ir_version=3)
case("conv_1d", lambda n: n.bn(n.stem(4, (2, 12), kernel=[3], strides=[2], dilations=[2]), 4, epsilon=0.5))
case("conv_3d", lambda n: n.bn(n.stem(4, (1, 4, 4, 4), kernel=[2, 2, 2], bias=False), 4))
case("conv_one_channel", lambda n: n.bn(n.stem(1), 1))
case("conv_chain", lambda n: n.bn(n.conv(n.bn(n.bn(n.stem(), 4), 4), 4, 5, **PADS), 5))
case("conv_grouped", lambda n: n.bn(n.conv(n.input(2, 4, 5, 5), 4, 6, group=2), 6))
case("conv_depthwise", lambda n: n.bn(n.conv(n.input(2, 4, 5, 5), 4, 8, group=4, bias=False), 8))
for groups in (1, 2, 4):
    case(
        f"transposed_{groups}_groups",
        lambda n, g=groups: n.bn(n.ConvTranspose(n.input(2, 4, 3, 3), n.normal(4, 4 // g, 2, 2), group=g), 4),
    )
case("transposed_1d_bias", lambda n: n.bn(n.ConvTranspose(n.input(2, 3, 5), n.normal(3, 4, 2), n.normal(4)), 4))
for label, bias in {"none": None, "scalar": (), "vector": (5,), "column": (5, 1), "matrix": (5, 5)}.items():
    for flip in (0, 1):

        def gemm(n, bias=bias, flip=flip):
            c = [] if bias is None else [n.normal(*bias)]
            return n.bn(n.Gemm(n.input(5, 5), n.normal(5, 5), *c, alpha=0.7, beta=-2.0, transA=flip, transB=flip), 5)

        case(f"gemm_bias_{label}_transposed_{flip}", gemm)
case("gemm_constant_a", lambda n: n.bn(n.Transpose(n.Gemm(n.normal(4, 4), n.input(4, 4), n.normal(4), transA=1)), 4))
case("gemm_open_bias", lambda n: n.bn(n.Gemm(n.input(3, 5), n.normal(5, 4), n.input(4)), 4), "bias is not known")
case("matmul", lambda n: n.bn(n.MatMul(n.input("N", 6), n.normal(6, 4)), 4))
case("matmul_add", lambda n: n.bn(n.Add(n.normal(4), n.MatMul(n.input(3, 6), n.normal(6, 4))), 4))
case("matmul_other_axis", lambda n: n.bn(n.MatMul(n.input(2, 4, 6), n.normal(6, 4)), 4), "axis of matmul1's")
case("matmul_constant_left", lambda n: n.bn(n.MatMul(n.normal(4, 4), n.input(2, 4, 4)), 4))
case("matmul_transposed", lambda n: n.bn(n.Transpose(n.MatMul(n.input(2, "T", 6), n.normal(6, 4)), perm=[0, 2, 1]), 4))
case("matmul_vector", lambda n: n.bn(n.MatMul(n.input(2, 4, 4), n.normal(4)), 4), "by a vector")
case("norm_after_norm", lambda n: n.bn(n.bn(n.input(2, 4, 3, 3), 4), 4, epsilon=0.1), "input of the graph")
case("norm_after_norm_other_axis", lambda n: n.bn(n.Transpose(n.bn(n.input(4, 4), 4)), 4), "same axis", left=2)

# Across other nodes
case("add", lambda n: n.bn(n.Add(n.stem(bias=False), n.normal(1, 4, 1, 1)), 4))
case("add_along_width", lambda n: n.bn(n.Add(n.stem(), n.normal(4)), 4))
case("add_stretches", lambda n: n.bn(n.Add(n.stem(1), n.normal(4, 1, 1)), 4), "may broadcast")
case("subtracted_from_constant", lambda n: n.bn(n.Sub(n.normal(4, 1, 1), n.stem()), 4))
case("subtract_constant", lambda n: n.bn(n.Sub(n.stem(), n.normal(4, 1, 1)), 4))
case("sum_of_convs", lambda n: n.bn(n.Sum(n.stem(), n.stem(), n.stem()), 4))
case("residual", lambda n: n.bn(n.Add(n.stem(), n.input(2, 4, 4, 4)), 4), "add1's input is an input")
case("mul", lambda n: n.bn(n.Mul(n.stem(), n.normal(4, 1, 1)), 4))
case("mul_by_zero", lambda n: n.bn(n.Mul(n.stem(), n.floats([0, 1, 2, 3]).reshape(4, 1, 1)), 4))
case("mul_by_mask", lambda n: n.bn(n.Mul(n.stem(), n.floats(np.eye(4))), 4), "cannot be carried")
case("div", lambda n: n.bn(n.Div(n.stem(), n.floats(3)), 4))
case("divisor", lambda n: n.bn(n.Div(n.floats(3), n.stem()), 4), "not known until run time")
case("scale_layer_before", lambda n: n.bn(n.Add(n.Mul(n.input(2, 4), n.normal(4)), n.normal(4)), 4))
for axis in (1, -3):
    case(f"concat_axis_{axis}", lambda n, a=axis: n.bn(n.Concat(n.stem(2), n.stem(4, bias=False), axis=a), 6))
case("concat_height", lambda n: n.bn(n.Concat(n.stem(), n.stem(), axis=2), 4))
case("concat_nested", lambda n: n.bn(n.Concat(n.Concat(n.stem(1), n.normal(2, 2, 4, 4), axis=1), n.stem(), axis=1), 7))
case("concat_one_relu", lambda n: n.bn(n.Concat(n.stem(2), n.Relu(n.stem(2)), axis=1), 4), "after relu1")
case("concat_twice", lambda n: n.bn(n.Concat(*[n.stem(2)] * 2, axis=1), 4), "read twice")
case("split", lambda n: [n.bn(part, 2) for part in n.Split(n.stem(), axis=1, outputs=2)])
case("transpose_spatial", lambda n: n.bn(n.Transpose(n.stem(), perm=[0, 1, 3, 2]), 4))
case("transpose_back", lambda n: n.bn(n.Transpose(n.Transpose(n.stem(), perm=[0, 2, 3, 1]), perm=[0, 3, 1, 2]), 4))
case("transpose_away", lambda n: n.bn(n.Transpose(n.stem(), perm=[0, 2, 3, 1]), 4), "axis of conv1's")
case("reshape_open", lambda n: n.bn(n.Reshape(n.stem(4, ("N", "H", "W")), [0, 0, -1]), 4))
case("reshape_open_same_names", lambda n: n.bn(n.Reshape(n.stem(4, ("?", "?", "?")), [0, 4, -1]), 4))
case("reshape_open_batch", lambda n: n.bn(n.Reshape(n.stem(4, ("N", 6, 6)), [-1, 4, 16]), 4))
case("reshape_open_both", lambda n: n.bn(n.Reshape(n.stem(4, ("N", "H", 6)), [1, 4, -1]), 4), "open extents")
case("reshape_merges_channels", lambda n: n.bn(n.Reshape(n.stem(), [2, 2, 32]), 2))
case("reshape_mixes_batch", lambda n: n.bn(n.Reshape(n.stem(), [1, 4, 32]), 4), "different scales")
case("reshape_features", lambda n: n.bn(n.Reshape(n.Gemm(n.input("N", 5), n.normal(5, 12)), [-1, 3, 2, 2]), 3))
case("squeeze", lambda n: n.bn(n.Squeeze(n.stem(4, (2, 3, 3)), [2, 3]), 4))
case("squeeze_opset_11", lambda n: n.bn(n.Squeeze(n.stem(4, ("N", 3, 3)), axes=[-1]), 4), opset=11)
case("unsqueeze", lambda n: n.bn(n.Unsqueeze(n.stem(), [2]), 4))
case("unsqueeze_in_front", lambda n: n.bn(n.Unsqueeze(n.stem(4, (4, 6, 6)), [0]), 4), "axis of conv1's")
case("flatten_one_position", lambda n: n.bn(n.Flatten(n.stem(4, (2, 3, 3))), 4))
case("flatten_positions", lambda n: n.bn(n.Flatten(n.stem(4, (2, 4, 4))), 16), "different scales")
case("dropout", lambda n: n.bn(n.Dropout(n.Identity(n.stem())), 4))
case("relu", lambda n: n.bn(n.Relu(n.stem()), 4), "after relu1")
case("max_pool", lambda n: n.bn(n.MaxPool(n.stem(), kernel_shape=[2, 2], **PADS), 4, gamma=n.floats([1, 2, 3, 4])))
case("max_pool_negative", lambda n: n.bn(n.GlobalMaxPool(n.stem()), 4, gamma=n.floats([1, -2, 3, 4])), "maximum")
case("average_pool", lambda n: n.bn(n.AveragePool(n.stem(), kernel_shape=[2, 2], **PADS), 4))
case(
    "average_counts_padding",
    lambda n: n.bn(n.AveragePool(n.stem(), kernel_shape=[2, 2], count_include_pad=1, **PADS), 4),
    "averages over padding",
)
case("mean", lambda n: n.bn(n.ReduceMean(n.stem(), [-1, 2], keepdims=0), 4), opset=18)
case("mean_of_channels", lambda n: n.bn(n.ReduceMean(n.stem(), axes=[1], keepdims=0), 4), "axis of conv1's")
case("slice", lambda n: n.bn(n.Slice(n.stem(), [1], [3], [-1]), 4))
case("slice_reverses_channels", lambda n: n.bn(n.Slice(n.stem(), [-1], [-9], [1], [-1]), 4), "works along an axis")
case("tile", lambda n: n.bn(n.Tile(n.stem(), [1, 1, 2, 3]), 4))
case("tile_channels", lambda n: n.bn(n.Tile(n.stem(2), [1, 2, 1, 1]), 4), "works along an axis")
case("gather_permutes_channels", lambda n: n.bn(n.Gather(n.stem(), [1, 2, -1, 0], axis=1), 4))
case("gather_repeats_a_channel", lambda n: n.bn(n.Gather(n.stem(), [1, 2, 2, 0], axis=1), 4), "works along an axis")
for mode in ("nearest", "linear", "cubic"):
    case(f"resize_{mode}", lambda n, m=mode: n.bn(n.Resize(n.stem(), "", np.float32([1, 1, 2, 1.5]), mode=m), 4))
case("resize_to_sizes", lambda n: n.bn(n.Resize(n.stem(), "", "", [2, 4, 7, 9], mode="linear"), 4))
case("resize_opset_10", lambda n: n.bn(n.Resize(n.stem(), np.float32([1, 1, 2, 2])), 4), opset=10)
case("upsample", lambda n: n.bn(n.Upsample(n.stem(), scales=[1.0, 1.0, 2.0, 2.0]), 4), opset=7)
case("resize_channels", lambda n: n.bn(n.Resize(n.stem(2), "", np.float32([1, 2, 1, 1])), 4), "works along an axis")
for mode in ("DCR", "CRD"):
    case(f"depth_to_space_{mode}", lambda n, m=mode: n.bn(n.DepthToSpace(n.stem(12), blocksize=2, mode=m), 3))
case("space_to_depth", lambda n: n.bn(n.SpaceToDepth(n.stem(2), blocksize=2), 8), "different scales")
case("cast_from_integers", lambda n: n.bn(n.Cast(n.Cast(n.stem(), to=6), to=1), 4), "one float type to another")


@defined("fill in a constant")
def resize_extrapolates(n):
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "mode": "linear"}
    return n.bn(n.Resize(n.stem(), np.float32([0, 0, 0, 0, 1, 1, 2, 2]), "", [2, 4, 5, 5], **crop), 4)


@defined()
def resize_to_the_size_of_another(n):
    y = n.stem(4, ("N", "H", "W"))
    sizes = n.Concat(n.Shape(y, end=2), n.Shape("x1", start=2), axis=0)
    return n.bn(n.Resize(y, "", "", sizes, mode="linear"), 4)


@defined(dtype=np.float16)
def cast_around(n):
    return n.Cast(n.bn(n.Cast(n.stem(), to=1), 4, **wide(n, 4)), to=10)


@defined("pass through float16", dtype=np.float16)
def cast_for_the_range(n):
    return n.Cast(n.Tanh(n.bn(n.Cast(n.stem(), to=1), 4, **wide(n, 4, gamma=[5000] * 4))), to=10)


@defined(ranks=3)
def reshape_by_own_shape(n):
    y = n.stem(4, ("N", "H", "W"))
    return n.bn(n.Reshape(y, n.Concat(n.Slice(n.Shape(y), [0], [2]), [-1], axis=0)), 4)


@defined(ranks=3, opset=11)
def reshape_by_own_shape_opset_11(n):
    y = n.stem(4, ("N", "H", "W"))
    return n.bn(n.Reshape(y, n.Concat(n.Unsqueeze(n.Gather(n.Shape(y), np.int64(0)), axes=[0]), [4, -1], axis=0)), 4)


@defined(ranks=3)
def reshape_by_input_shape(n):
    y = n.stem(4, ("N", "H", "W"))
    batch = n.Reshape(n.Squeeze(n.Shape("x1", end=1)), [-1])
    return n.bn(n.Reshape(y, n.Concat(batch, [4, -1], axis=0), allowzero=1), 4)


@defined()
def gamma_from_the_channel_count(n):
    y = n.stem(4, ("N", "H", "W"))
    return n.bn(y, 4, gamma=n.Expand(n.CastLike(np.float64(1), y), n.Shape(y, start=1, end=2)))


@defined()
def channel_shuffle(n):
    groups = n.Reshape(n.stem(6), [2, 2, 3, 4, 4])
    return n.bn(n.Reshape(n.Transpose(groups, perm=[0, 2, 1, 3, 4]), [2, 6, 4, 4]), 6)


# Into the readers


case("before_conv", lambda n: n.conv(normed(n, 2, 4, 5, 5), 4, 4, bias=False))
case("before_grouped_conv", lambda n: n.conv(normed(n, 2, 4, 7), 4, 6, [3], group=2, strides=[2]))
case("before_padded_conv", lambda n: n.conv(normed(n, 2, 4, 5, 5), 4, 4, **PADS), "pads with zeros")
case("before_same_conv", lambda n: n.conv(normed(n, 2, 4, 5, 5), 4, 4, auto_pad="SAME_UPPER"), "pads with zeros")
case("before_same_pointwise", lambda n: n.conv(normed(n, 2, 4, 5, 5), 4, 4, (1, 1), auto_pad="SAME_LOWER"))
case("before_transposed", lambda n: n.ConvTranspose(normed(n, 2, 4, 3, 3), n.normal(4, 4, 2, 2)), "cannot cross")
case("before_reflection", lambda n: n.conv(n.Pad(normed(n, 2, 4, 5, 5), [0, 0, 1, 1] * 2, mode="reflect"), 4, 4))
case("before_zero_pad", lambda n: n.conv(n.Pad(normed(n, 2, 4, 5, 5), [0, 0, 1, 1] * 2), 4, 4), "with a constant")
case("before_gemm", lambda n: n.Gemm(normed(n, 3, 5), n.normal(5, 5), n.normal(5), transB=1, alpha=0.5, beta=3.0))
case("before_transposed_a", lambda n: n.Gemm(normed(n, 5, 5), n.normal(5, 5), transA=1), "axis of gemm1's")
case("before_matmul", lambda n: n.MatMul(normed(n, 3, 5), n.normal(5, 5)))
case(
    "before_matmul_add",
    lambda n: n.Add(n.MatMul(n.Transpose(normed(n, 5, 5, 2), perm=[0, 2, 1]), n.normal(5, 5)), n.normal(5)),
)
case("before_flatten", lambda n: n.Gemm(n.Flatten(normed(n, "N", 3, 2, 2)), n.normal(4, 12), n.normal(4), transB=1))
case(
    "before_pooled_head", lambda n: n.Gemm(n.Flatten(n.GlobalAveragePool(normed(n, "N", 3, "H", "W"))), n.normal(3, 4))
)
case("before_concat", lambda n: n.conv(n.Concat(normed(n, 2, 2, 5, 5), normed(n, 2, 3, 5, 5), axis=1), 5, 4))
case("before_scale_layer", lambda n: n.Add(n.Mul(normed(n, 2, 4, 3), n.normal(4, 1)), n.normal(4, 1)))
case("before_space_to_depth", lambda n: n.conv(n.SpaceToDepth(normed(n, 2, 3, 6, 6), blocksize=2), 12, 4))
case("before_resize", lambda n: n.conv(n.Resize(normed(n, 2, 3, 4, 4), "", np.float32([1, 1, 2, 2])), 3, 4))
case("before_concat_twice", lambda n: n.conv(n.Concat(*[normed(n, 2, 2, 5, 5)] * 2, axis=1), 4, 4))
case("used_as_weights", lambda n: n.Conv(n.input(2, 4, 5, 5), normed(n, 4, 4, 3, 3)), "cannot cross")
case("on_both_sides", lambda n: n.bn(n.conv(n.bn(n.Relu(n.input(2, 4, 5, 5)), 4), 4, 4), 4))


@defined()
def before_two_convs(n):
    y = normed(n, 2, 4, 5, 5)
    return [n.conv(y, 4, 2), n.conv(y, 4, 3, (1, 1))]


@defined("pads with zeros")
def before_two_convs_one_padded(n):
    y = normed(n, 2, 4, 5, 5)
    return [n.conv(y, 4, 2), n.conv(y, 4, 3, **PADS)]


@defined("output of the graph", left=2)
def before_two_norms(n):
    y = normed(n, 2, 4)
    return [n.bn(y, 4), n.bn(y, 4)]


# Sharing
case("also_read", lambda n: n.Add(n.bn(y := n.stem(), 4), n.Relu(y)), "conv1's output is also read by relu1")
case("also_an_output", lambda n: [y := n.stem(), n.bn(y, 4)], "also an output")
case("norm_is_an_output", lambda n: [y := n.bn(n.stem(), 4), n.Relu(y)])


@defined()
def shared_weights(n):
    weights, bias = n.constant(n.normal(4, 3, 3, 3)), n.constant(n.normal(4))
    first, second, third = (n.Conv(n.input(1, 3, 5, 5), weights, bias) for _ in range(3))
    return [n.bn(first, 4), n.bn(second, 4), third, n.Identity(weights)]


@defined("after relu1")
def shared_parameters(n):
    shared = {key: n.constant(value) for key, value in n.statistics(4).items()}
    return [n.bn(y, 4, **shared) for y in (n.stem(), n.bn(n.Relu(n.stem()), 4, **shared), n.stem())]


@defined()
def name_collisions(n):
    names = ["c1_folded", "c1_folded_1", "conv1.bias", "conv1.bias_1", "conv1_bias", "c1_fused"]
    return n.Sum(n.bn(n.stem(bias=False), 4), *(n.constant(n.normal(1), name) for name in names))


# Constants
@defined()
def from_constant_nodes(n):
    y = n.Conv(n.input(2, 3, 5, 5), n.Constant(value=numpy_helper.from_array(n.normal(4, 3, 3, 3))))
    return n.bn(y, 4, gamma=n.Constant(value_floats=[1.0, -2, 3, 4]), mean=n.Identity(n.Identity(n.normal(4))))


@defined()
def computed_constants(n):
    weights = n.Transpose(n.Cast(n.normal(3, 3, 3, 4).astype(np.float16), to=1), perm=[3, 2, 0, 1])
    gamma = n.ConstantOfShape([4], value=numpy_helper.from_array(n.floats([1.5])))
    beta, mean = n.Split(n.Reshape(n.normal(2, 4), [-1]), outputs=2)
    y = n.Conv(x := n.input(2, 3, 5, 5), weights, n.Expand(n.CastLike(np.float64(0.5), x), [4]))
    return n.bn(y, 4, gamma=gamma, beta=beta, mean=mean, var=n.Add(n.Abs(n.normal(4)), n.floats(1)))


@defined()
def sparse_constant(n):
    values, places = numpy_helper.from_array(n.normal(3), "v"), numpy_helper.from_array(np.array([1, 5, 10]))
    weights = n.Constant(sparse_value=helper.make_sparse_tensor(values, places, [3, 4]))
    return n.bn(n.Gemm(n.input(2, 3), weights), 4)


case("computed_at_opset_9", lambda n: n.bn(n.Add(n.stem(), n.Unsqueeze(n.normal(4), axes=[1, 2])), 4), opset=9)
case("overridable", lambda n: n.bn(n.stem(), 4, gamma=n.constant(n.normal(4), n.input(4, name="g"))), "may change")
case("open_mean", lambda n: n.bn(n.stem(), 4, mean=n.input(4)), "mean is not known")
case("open_weights", lambda n: n.bn(n.Conv(n.input(2, 3, 5, 5), n.input(4, 3, 3, 3)), 4), "weight is not known")
case("training", lambda n: n.bn(n.stem(), 4, training_mode=1, outputs=3)[0], "training mode", opset=15)
case("not_spatial", lambda n: n.bn(n.stem(), 4, 4, 4, spatial=0), "different scales", opset=7)
case(
    "not_spatial_before_gemm",
    lambda n: n.Gemm(n.Flatten(n.bn(n.input(2, 3, 2), 3, 2, spatial=0)), n.normal(6, 4), n.normal(4)),
    opset=7,
)

# Numbers
case("default_epsilon", lambda n: n.bn(n.stem(), 4, epsilon=None, var=n.floats([1e-5, 3e-5, 2e-6, 1e-4])))
case("degenerate", lambda n: n.bn(n.stem(), 4, gamma=n.floats([0, -1.3, 0.7, -0.2]), var=n.floats([0.5, 2, 0, 1])))
case("float16", lambda n: n.bn(n.stem(), 4), dtype=np.float16)
case("float64", lambda n: n.bn(n.Gemm(n.input(3, 6), n.normal(6, 4), n.normal(4)), 4), dtype=np.float64)


@defined("overflow float16", dtype=np.float16, spread=1e-3)
def float16_overflow(n):
    y = n.Conv(n.input(2, 3, 4, 4), 300 * n.normal(4, 3, 3, 3))
    return n.bn(y, 4, gamma=n.floats([1, 2, 1, 1]), var=n.floats([1, 0, 2, 1]), epsilon=1e-5)


@defined(dtype=np.float16)
def float16_large_weights_and_large_scale_apart(n):
    y = n.Gemm(n.input(2, 3), n.floats([[3000, 0.01]] * 3))
    return n.bn(y, 2, gamma=n.floats([1, 1000]))


@defined("loses precision", dtype=np.float16, spread=1e4)
def float16_underflow(n):
    return n.Gemm(n.bn(n.input(2, 3), 3, **wide(n, 3, var=[1e10] * 3)), n.normal(3, 4) / 100)


@defined("lose the signal in float16", dtype=np.float16)
def float16_raw_features(n):
    given = {"mean": n.floats([980, 310, 1900]), "var": n.floats([16, 9, 4])}
    return n.Gemm(n.bn(n.input("N", 3), 3, **given), n.normal(6, 3), transB=1)


@defined("lose the signal in float32")
def timestamps(n):
    return n.Gemm(n.bn(n.input("N", 2), 2, mean=n.floats([1.7e9, 0]), var=n.floats([1e8, 1])), n.normal(2, 4))


case("mixed_types", lambda n: n.bn(n.stem(), 4, **wide(n, 4, var=[1, 1e5, 2, 1])), dtype=np.float16, opset=15)


# Quantized weights


case("int8", quantized_conv)
case("int8_lowest", lambda n: quantized_conv(n, lowest=True))
case("int8_lowest_no_zero_point", lambda n: quantized_conv(n, lowest=True, zero=None))
case("uint8", lambda n: quantized_conv(n, dtype=np.uint8, zero=100))
case("int8_then_two_norms", lambda n: n.bn(quantized_conv(n), 4))
case("int8_int32_bias", lambda n: quantized_conv(n, [n.DequantizeLinear(np.int32([9, -7, 5, 300]), n.floats(0.01))]))
case("int8_one_scale", lambda n: quantized_conv(n, per_channel=False))
case("int8_one_scale_opset_10", lambda n: quantized_conv(n, per_channel=False), "opset 13", opset=10)
case("int8_other_axis", lambda n: quantized_conv(n, axis=1), "not quantized channel by channel")
case("int8_matmul", lambda n: n.bn(n.MatMul(n.input(2, 4), quantized(n, (4, 4), -1)), 4))
case(
    "int8_after_norm",
    lambda n: n.conv(n.Conv(normed(n, 2, 3, 5, 5), quantized(n, (3, 3, 3, 3), 0)), 3, 3),
    "not quantized",
)
case("int8_cast", lambda n: n.bn(n.MatMul(n.input(2, 4), n.Cast(np.eye(4, dtype=np.int8), to=1)), 4), "become float")


@defined()
def int8_shared(n):
    weights = quantized(n, (4, 3, 3, 3), 0)
    return [n.bn(n.Conv(n.input(2, 3, 5, 5), weights), 4), n.Conv(n.input(2, 3, 5, 5), weights)]


@defined()
def int8_quantized_in_the_graph(n):
    grid = n.constant(n.floats([0.02, 0.03, 0.04, 0.05])), n.constant(np.zeros(4, np.int8))
    weights = n.DequantizeLinear(n.QuantizeLinear(n.normal(4, 3, 3, 3), *grid, axis=0), *grid, axis=0)
    return n.bn(n.Conv(n.input(2, 3, 5, 5), weights), 4)


# Subgraphs and functions


@defined()
def inside_if(n):
    x, weights = n.input(2, 3, 5, 5), n.constant(n.normal(4, 3, 3, 3))

    def branch():
        return n.bn(n.Reshape(n.Conv(x, weights), [2, 4, 9, 1]), 4)

    return either(n, branch, lambda: either(n, branch, branch))


@defined()
def conv_outside_norm_inside(n):
    y = n.stem()
    return either(n, lambda: n.bn(y, 4), lambda: n.Identity(n.normal(2, 4, 4, 4)))


@defined()
def norm_outside_conv_inside(n):
    y = normed(n, 2, 4, 5, 5)
    return either(n, lambda: n.conv(y, 4, 2), lambda: n.conv(y, 4, 2))


@defined("also read by")
def read_in_a_branch(n):
    y = n.stem()
    return [n.bn(y, 4), either(n, lambda: n.Relu(y), lambda: n.Neg(y))]


@defined()
def inside_loop(n):
    inputs = [n.info("i", [], np.int64), n.info("go", [], bool), n.info("state", [1, 3, 4, 4])]
    body = n.subgraph(lambda: [n.Identity("go"), n.Tanh(n.bn(n.conv("state", 3, 3, **PADS), 3))], inputs)
    return n.Loop(n.input(dtype=np.int64), np.array(True), n.input(1, 3, 4, 4), body=body)


@defined(ir_version=10)
def inside_functions(n):
    norm = define_norm(n)
    n.function("Layer", ["x", "w"], lambda: n.Conv("x", "w"))
    n.function("Block", list("xwgbmv"), lambda: n.Norm(n.Layer("x", "w", domain="local"), *"gbmv", domain="local"))
    y = n.Block(n.input(2, 3, 6, 6), n.normal(3, 3, 2, 2), *n.statistics(3).values(), domain="local")
    return norm(n.conv(y, 3, 4), 4, eps=0.5)


@defined("after relu1", ir_version=10)
def one_call_folds_and_one_does_not(n):
    norm = define_norm(n)
    return norm(n.Relu(norm(n.stem(), 4)), 4)


case("before_unknown_operator", lambda n: n.Opaque(n.bn(n.stem(), 4), domain="example"))
case(
    "after_unknown_operator",
    lambda n: n.bn(n.Add(n.conv(n.Opaque(n.input(2, 3, 5, 5), domain="example"), 3, 4), n.normal(4, 1, 1)), 4),
)
case("unknown_operator_then_norm", lambda n: n.conv(n.bn(n.Opaque(n.input(2, 3, 5, 5), domain="example"), 3), 3, 4))
