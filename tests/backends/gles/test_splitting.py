"""A tensor past the driver's limits is split, never cut short."""

from dataclasses import replace

import numpy as np
import pytest

from normserve.backends.gles.commands import BINDINGS, RESIDUAL_BINDINGS, DriverLimits, ShaderDispatch, divisor
from normserve.kernels import Affine, Conversion, Image, Lookup, Statistic, Statistics, Window
from normserve.operators import OPERATORS
from normserve.tensors import DType, Layout
from tests.backends.devices import hold_to, lowered
from tests.backends.gles.running import assert_right, lower, run
from tests.cases import extremes, images, integers, residuals
from tests.cases.case import image

BATCH_NORM = OPERATORS["batch_normalization"](epsilon=1e-5)
LAYER_NORM = OPERATORS["layer_normalization"](epsilon=1e-5)
GUARANTEED = DriverLimits(block_bytes=1 << 27, alignment=256, groups=65535, width=128)


def lrn(size, **attributes):
    return OPERATORS["local_response_normalization"](size=size, alpha=2, beta=0.75, **attributes)


def examples(rng, shape, layout):
    """Operators that give every view of this shape, with the shapes of their parameters."""
    channels = shape[layout.channel_axis(4)]
    per_channel = {"gamma": channels, "beta": channels}
    groups = int(rng.choice([count for count in range(1, channels + 1) if channels % count == 0]))
    axis = int(rng.integers(4))
    yield BATCH_NORM, {"mean": channels, "var": channels, **per_channel}
    yield lrn(5), {}
    yield lrn(8, type="in_map_1d", even_window="low"), {}
    yield lrn(3, type="in_map_2d"), {}
    yield lrn(int(rng.choice([6, 255])), type="in_map_2d", even_window="high"), {}
    yield OPERATORS["instance_normalization"](epsilon=1e-5), per_channel
    yield OPERATORS["group_normalization"](epsilon=1e-5, groups=groups), per_channel
    yield LAYER_NORM.replaced(axis=axis), {"gamma": shape[axis:], "beta": shape[axis:]}
    yield OPERATORS["l2_normalization"](axis=axis), {}


def with_tile(limits, tile):
    small = replace(limits, block_bytes=16 * (tile + 2 * limits.granule), width=128)
    assert small.tile == tile
    return small


def assert_within(limits, kernel):
    from normserve.backends.gles.device import commands_of

    for command in commands_of(kernel, limits):
        if isinstance(command, ShaderDispatch):
            assert 0 < command.groups <= limits.groups
            assert command.shader.width <= limits.width
            for binding, (_, offset, nbytes) in command.ranges.items():
                assert binding < (RESIDUAL_BINDINGS if kernel.residual else BINDINGS)
                assert offset % limits.alignment == 0
                assert 0 < nbytes <= limits.block_bytes
            numbers = np.hstack([value for value in command.uniforms.values() if not isinstance(value, float)])
            assert -(2**31) <= numbers.min() <= numbers.max() < 2**31


SHAPES = [(3, 5, 7, 9), (2, 8, 4, 12), (2, 331, 1, 1), (2, 1, 1, 332), (1, 3, 2, 257), (2, 260, 3, 2), (1, 2, 70, 6)]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [DType.FLOAT32, DType.FLOAT16])
@pytest.mark.parametrize("layout", Layout)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_small_limits_change_no_result(device, shape, layout, dtype):
    rng = np.random.default_rng(shape)
    for tile in (20, 64, 404):
        device.limits = with_tile(device.limits, tile)
        for operator, parameters in examples(rng, shape, layout):
            values = {slot: rng.uniform(0.5, 2, extents) for slot, extents in parameters.items()}
            values["input"] = dtype.round(rng.normal(1, 2, shape))
            assert_within(device.limits, lower(operator, values, layout)[0])
            assert_right(device, operator, values, layout)


def split_cases():
    for source in (extremes, images, integers, residuals):
        yield from [case for case in source.cases() if 200 < case.size < 5000 and case.dtype is not DType.FLOAT64][::5]
    for shape in [(9, 3, 2, 6), (9, 4, 4, 4), (2, 3, 20, 20), (2, 450, 1, 3)]:
        yield image("quads", shape, output_layout="NCHW", reverse_channels=True)


@pytest.mark.slow
@pytest.mark.parametrize("case", list(split_cases()), ids=lambda case: case.id)
def test_conversions_residuals_and_rescaling_are_split(device, case):
    for tile in (64, 404):
        device.limits = with_tile(device.limits, tile)
        assert_within(device.limits, lowered(case))
        hold_to(case, device)


def test_a_residual_is_refused_by_a_driver_with_too_few_storage_blocks(device):
    device.limits = replace(device.limits, bindings=BINDINGS)
    assert "allows 4; use cpu" in device.check(Affine(DType.FLOAT32, 1, 1, 1, 1, residual=True))


@pytest.mark.parametrize("shape", [(6, 5, 3), (6, 100, 1), (12, 3, 8), (6, 2, 45)], ids=str)
def test_groups_of_channels_are_split(device, shape):
    rng = np.random.default_rng(0)
    device.limits = with_tile(device.limits, 40)
    operator = OPERATORS["fuse_batch_normalization"](epsilon=1e-5, weights_format="IOHW", groups=3)
    values = {slot: rng.uniform(0.5, 2, 3 * shape[1]) for slot in ("mean", "var", "gamma")}
    assert_right(device, operator, {"weights": DType.BFLOAT16.round(rng.normal(size=shape)), **values})


@pytest.mark.usefixtures("adapter")
@pytest.mark.parametrize("limits", [GUARANTEED, replace(GUARANTEED, block_bytes=1 << 40)])
@pytest.mark.parametrize(
    "kernel",
    [
        Affine(DType.FLOAT16, 1, 1, 3 * 10**9, 1),
        Affine(DType.FLOAT32, 2, 2, 3, 10**9 + 1),
        Window(DType.FLOAT16, 1, 1, 3, 3 * 10**9, 2, 2, 1, 1, 1),
        Window(DType.FLOAT32, 1, 1, 3 * 10**9, 1, 127, 127, 1, 1, 1),
        Window(DType.FLOAT32, 1, 3, 10**8, 1, 1, 1, 1, 1, 1),
        Statistics(DType.FLOAT32, Statistic.VARIANCE, 1, 1, 1, 3 * 10**9, 1, 0),
        Statistics(DType.FLOAT32, Statistic.VARIANCE, 10**9, 1, 1, 4, 1, 0),
        Statistics(DType.FLOAT16, Statistic.NORM, 1, 2, 10**9, 1, 10**9, 0),
        Statistics(DType.FLOAT16, Statistic.MEAN_SQUARE, 3, 1, 1, 10**9, 1, 0, residual=True),
        Image(DType.UINT8, 2, 3, 10**9, Layout.NHWC, Layout.NCHW, True, conversion=Conversion(DType.FLOAT32)),
        Image(DType.FLOAT32, 10**7, 4, 100, Layout.NHWC, Layout.NCHW),
        Lookup(DType.INT8, 3 * 10**9),
    ],
)
def test_huge_kernels_keep_to_what_every_driver_allows(kernel, limits):
    assert_within(limits, kernel)


def test_a_divisor_divides_exactly():
    rng = np.random.default_rng(0)
    for value in [*range(1, 300), *rng.integers(1, 2**27, 300).tolist(), 2**27]:
        _, multiplier, shift = divisor(value)
        for n in (0, value - 1, value, 2**31 - 1, (2**31 - 1) // value * value - 1):
            assert ((n * (multiplier % 2**32) >> 32) + n) >> shift == n // value


@pytest.mark.slow
@pytest.mark.parametrize(
    ("operator", "shape", "parameters"),
    [
        (BATCH_NORM, (1, 5, 7_340_033), ("mean", "var")),
        (lrn(3), (1, 5, 7_340_033), ()),
        (LAYER_NORM, (1, 36_700_165), ()),
    ],
    ids=["affine", "window", "statistics"],
)
def test_140_mib_are_right_to_the_last_element(device, operator, shape, parameters):
    """The input repeats a short pattern whose length divides no tile, so a small tensor gives the reference."""
    rng = np.random.default_rng(0)
    period = 29 if len(shape) == 3 else 5
    values = {slot: rng.uniform(0.5, 2, 5) for slot in parameters}
    pattern = rng.normal(size=(*shape[:-1], period)).astype(np.float32)
    reference = operator.reference({**values, "input": pattern}, Layout.NCHW)["output"].astype(np.float32)

    def repeated(array):
        return np.ascontiguousarray(np.tile(array, shape[-1] // period + 1)[..., : shape[-1]])

    error = run(device, *lower(operator, {**values, "input": repeated(pattern)}))
    error -= repeated(reference)
    assert error.nbytes > 140 << 20
    assert np.abs(error, out=error).max() < 1e-5
