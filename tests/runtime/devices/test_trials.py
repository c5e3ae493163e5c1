"""The search for trials, on each back end's own planning. No driver is needed."""

import math
from random import Random

import pytest

from normserve.backends.base import DriverLaunch
from normserve.backends.gles.commands import DriverLimits, ShaderDispatch
from normserve.backends.opencl.device import dispatches_of
from normserve.backends.opencl.dispatch import MAX_ELEMENTS, GroupLimits
from normserve.kernels import (
    Affine,
    Conversion,
    Epilogue,
    EpilogueFunction,
    Image,
    Lookup,
    Statistic,
    Statistics,
    Window,
)
from normserve.runtime.devices.trials import MOST_ELEMENTS, find_trials
from normserve.tensors import DType, Layout
from tests.backends.devices import adapter

FLOATS = [DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16]
INTEGERS = [DType.UINT8, DType.INT8]


class OpenCLPlanner:
    def __init__(self, *limits):
        self.limits = GroupLimits(*limits)

    def bind(self, kernel):
        return DriverLaunch(frozenset(each.structure for each in dispatches_of(kernel, self.limits)), None)

    def bind_in_pieces(self, kernel, elements):
        return None


class GlesPlanner:
    def __init__(self, *limits):
        self.limits = DriverLimits(*limits)

    def bind(self, kernel, limits=None):
        adapter("gles:0")  # Its module can be imported only once discovery has found PyOpenGL.
        from normserve.backends.gles.device import commands_of

        commands = commands_of(kernel, limits or self.limits)
        return DriverLaunch(frozenset(each.shader for each in commands if isinstance(each, ShaderDispatch)), None)

    def bind_in_pieces(self, kernel, elements):
        return self.bind(kernel, self.limits.with_tile(elements))


PLANNERS = {
    "opencl-large": OpenCLPlanner(1024, 49152),
    "opencl-phone": OpenCLPlanner(256, 16384, False),
    "opencl-least": OpenCLPlanner(1, 2048),
    "gles-large": GlesPlanner(2**31 - 1, 32, 2**31 - 1, 1024, 16),
    "gles-least": GlesPlanner(2**27, 256, 65535, 128, 8),
}


def any_kernel(random, most=MAX_ELEMENTS):
    """A kernel of any family and of up to `most` elements, with numbers from the ordinary to the absurd."""
    extents, room = [], round(most ** random.choice([0.3, 0.6, 1]))
    for _ in range(4):
        extent = random.choice([1, round(room ** random.random()), round(room ** random.random()), room])
        extents.append(extent // random.choice([1, 1, 2, 8]) or 1)
        if random.random() < 0.4:
            extents[-1] = extents[-1] // 8 * 8 or extents[-1]
        room //= extents[-1]
    a, b, c, d = random.sample(extents, 4)

    def number():
        return random.choice([1e-37, 1e-5, 0.5, 1, 1e4, 1e37])

    dtype, output = random.choice(FLOATS + INTEGERS), random.choice(FLOATS + INTEGERS)
    conversion = Conversion(output, number(), 3) if output.is_integer else Conversion(output)
    conversion = conversion if dtype.is_integer or (output is not dtype and random.random() < 0.4) else None
    residual = not dtype.is_integer and random.random() < 0.25
    epilogue = Epilogue(random.choice(list(EpilogueFunction)), number(), number())
    match random.randrange(11):
        case 0 | 1:
            view = (1, a * b, c, d) if residual or conversion else (a, b, c, d)
            return Affine(dtype, *view, epilogue, conversion=conversion, residual=residual)
        case 2 | 3 | 4:
            size, beta = (
                random.choice([1, 2, 3, 4, 5, 5, 8, 9, 11, 255]),
                random.choice([0, 0.25, 0.75, 0.75, 2, -1, 50]),
            )
            view = random.choice([(a * b, 1, c, d), (a, b, c, d)])
            reach = random.sample([(size - 1) // 2, size // 2], 2)
            kappa, coeff = random.choice([0, 1, number(), -number()]), random.choice([0, number(), number(), -1])
            return Window(random.choice(FLOATS), *view, *reach, kappa, coeff, beta)
        case 5 | 6 | 7 | 8:
            views = [(a, 1, b, c * d), (a, b, c, d), (a, b * c, d, 1)]
            outer, rows, kept, columns = (a * b, 1, 1, c * d) if residual else random.choice(views)
            repeat = random.choice([1, math.gcd(d, columns), columns, kept * columns])
            statistic, epsilon = random.choice(list(Statistic)), random.choice([0, number()])
            return Statistics(
                dtype, statistic, outer, rows, kept, columns, repeat, epsilon, epilogue,
                conversion=conversion, residual=residual,
            )  # fmt: skip
        case 9:
            layouts = random.choice(list(Layout)), random.choice(list(Layout))
            channels = random.choice([2, 3, 4, b + 1])
            reverse = layouts[0] is layouts[1] or random.random() < 0.5
            return Image(dtype, a, channels, max(c * d // 4, 1), *layouts, reverse, conversion=conversion)
    return Lookup(DType.INT8, a * b * c * d, conversion=Conversion(DType.UINT8, number(), 3))


def trials_of(planner, kernel):
    """The trials, which must be small, and run exactly the kernel's programs."""
    programs = planner.bind(kernel).programs
    trials = find_trials(planner, kernel, programs)
    assert frozenset().union(*(trial.launch.programs for trial in trials)) == programs, kernel
    assert max(trial.kernel.size for trial in trials) <= 2 * MOST_ELEMENTS
    assert len(trials) < 40
    return trials


@pytest.mark.parametrize("count", [12, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", PLANNERS)
def test_every_kernel_has_small_trials_of_its_own_programs(name, count):
    random = Random(count)
    for _ in range(count):
        trials_of(PLANNERS[name], any_kernel(random))


@pytest.mark.parametrize("name", PLANNERS)
def test_an_aligned_job_is_tried_on_the_ragged_shapes_that_share_its_programs(name):
    kernel = Affine(DType.FLOAT16, 1, 2, 8, 64)
    trials = trials_of(PLANNERS[name], kernel)
    assert any(trial.kernel.size % 8 for trial in trials)
    assert (trials[0].kernel.outer, trials[0].kernel.channels, trials[0].kernel.inner) == (2, 8, 64)


@pytest.mark.parametrize("columns", [33, 20_001, 70_001, 10_000_001])
def test_some_trial_has_a_row_that_begins_inside_a_vector(columns):
    kernel = Statistics(DType.FLOAT16, Statistic.VARIANCE, 1, 1, 1, columns, 1, 1e-5)
    trials = [trial.kernel for trial in trials_of(PLANNERS["opencl-large"], kernel)]
    assert any(trial.outer * trial.kept > 1 and trial.columns % 2 for trial in trials)


def test_shaders_that_only_a_huge_tensor_needs_are_tried_in_pieces():
    trials = trials_of(PLANNERS["gles-least"], Window(DType.FLOAT32, 1, 1, 5, 30_000_000, 2, 2, 1, 1e-4, 0.75))
    resumed = [trial for trial in trials if any("RESUME" in shader.flags for shader in trial.launch.programs)]
    assert resumed
    assert all(trial.in_pieces for trial in resumed)
