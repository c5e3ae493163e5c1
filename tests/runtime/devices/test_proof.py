"""A program that a real driver compiles wrongly is caught before it serves, and a sound one is never refused."""

import asyncio
from dataclasses import replace
from importlib import import_module
from random import Random

import numpy as np
import pytest

from normserve.backends.base import CompileError
from normserve.client import Client
from normserve.errors import Unsupported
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
from normserve.runtime.devices import session
from normserve.runtime.devices.proof import prove
from normserve.tensors import DType, Layout
from tests.backends.devices import adapter, callers_queue
from tests.graph.nodes import graph
from tests.marks import quick_if
from tests.runtime.devices.test_trials import any_kernel
from tests.runtime.flaky import Script
from tests.runtime.running import open_pool, plan_of, submit

F32, F16, U8, I8 = DType.FLOAT32, DType.FLOAT16, DType.UINT8, DType.INT8
DRIVERS = ["opencl", "gles"]


@pytest.fixture
def plant(monkeypatch):
    """Replaces text in the source of the programs that have all of `defines`, as a miscompile of just those would."""

    def plant(backend, defines, right, wrong):
        def spoil(text, present):
            if not set(defines) <= set(present):
                return text
            assert right in text
            return text.replace(right, wrong)

        adapter(f"{backend}:0")
        if backend == "opencl":
            programs = import_module("normserve.backends.opencl.programs")
            source_of = programs._source

            def spoiled_source(*arguments):
                source = source_of(*arguments)
                present = [source.entry, *(option.removeprefix("-D") for option in source.options)]
                return replace(source, text=spoil(source.text, present))

            monkeypatch.setattr(programs, "_source", spoiled_source)
        else:
            device = import_module("normserve.backends.gles.device")
            glsl = device.glsl
            monkeypatch.setattr(device, "glsl", lambda shader: spoil(glsl(shader), [shader.name, *shader.flags]))

    return plant


@pytest.fixture
def pool(backend):
    """The back end's first device, and after it a stand-in that `auto` takes only if that device cannot run a job."""
    adapters = [replace(adapter(f"{backend}:0"), emulated=True), Script(emulated=True).adapter]
    pool = open_pool(enabled=[backend], discover=lambda *_: adapters)
    yield pool
    pool.close()


@pytest.fixture
def proofs(monkeypatch):
    """The kernels that have been proved since the self-test."""
    proved = []

    def counted(device, kernel, programs):
        proved.extend([kernel] * (kernel.dtype is not F32))
        prove(device, kernel, programs)

    monkeypatch.setattr(session, "prove", counted)
    return proved


def activate(pool, selector, x, function="abs"):
    node = {"name": "y", "operator": "activation", "input": "x", "activation": function}
    plan = plan_of(graph(node, inputs={"x": {"shape": [-1], "dtype": x.dtype.name}}))
    result = asyncio.run(submit(pool, selector, plan, {"x": x.copy()}))
    np.testing.assert_array_equal(result.values["y"], np.abs(x) if function == "abs" else np.square(x))
    return result.device


IN_ABS = {
    ("opencl", "everywhere"): ("return fabs(x);", "return 0.0f;"),
    ("opencl", "ragged edge"): ("lane[l] = stored.lane[l]", "lane[l] = 0"),
    ("opencl", "past the end"): ("- (begin) < (end) - (begin))", "- (begin) <= (end) - (begin))"),
    ("gles", "everywhere"): ("return abs(x);", "return vec4(0.0);"),
    ("gles", "ragged edge"): ("blend(block[quad], value, own_lanes(quad))", "block[quad]"),
    ("gles", "past the end"): ("lead + LANES), uvec4(count))", "lead + LANES), uvec4(count + 1))"),
}


@pytest.mark.parametrize(("backend", "where"), IN_ABS)
def test_a_miscompiled_structure_is_refused_once_and_alone(plant, proofs, pool, backend, where):
    # On OpenCL the jobs have no ragged edge, and share their program with those that do. GLES has a shader for each.
    extra = 3 if backend == "gles" else 0
    plant(backend, ["ABS"], *IN_ABS[backend, where])
    first, second = f"{backend}:0", f"{backend}:1"
    for size in (64, 64, 72):
        with pytest.raises(Unsupported, match=f"{first} cannot run this: .*known-answer check"):
            activate(pool, first, -np.arange(size + extra, dtype=np.float16))
    assert len(proofs) == 1
    assert activate(pool, "auto", -np.arange(128 + extra, dtype=np.float16)) == second
    assert activate(pool, "auto", -np.arange(32 + extra, dtype=np.float16), "square") == first
    assert (pool.devices[0].state, pool.devices[0].faults) == ("ready", 0)


def test_a_miscompiled_structure_is_refused_in_a_callers_own_context(plant, proofs):
    queue = callers_queue()
    from pyopencl.array import to_device

    plant("opencl", ["ABS"], *IN_ABS["opencl", "ragged edge"])
    x = to_device(queue, -np.arange(64, dtype=np.float16))
    with Client.in_process(backends="cpu") as client:
        wrong, right = (
            client.function(client.configure("activation", input={"shape": [-1], "dtype": x.dtype}, activation=name))
            for name in ("abs", "square")
        )
        for _ in range(2):
            with pytest.raises(Unsupported, match="known-answer check"):
                wrong(x, out=x)
            np.testing.assert_array_equal(right(x).get(), np.arange(64, dtype=np.float16) ** 2)
    assert len(proofs) == 2
    assert (x.get() <= 0).all()


@pytest.mark.parametrize("backend", DRIVERS)
def test_a_sound_structure_is_proved_at_its_first_use_only(proofs, pool, backend):
    for size in (64, 64, 128, 4096):
        activate(pool, f"{backend}:0", -np.arange(size, dtype=np.float16))
    assert len(proofs) == 1


@pytest.mark.parametrize("backend", DRIVERS)
def test_a_structure_that_is_compiled_but_not_yet_proved_is_not_bound(pool, backend):
    node = {"name": "y", "operator": "activation", "input": "x", "activation": "abs"}
    schedule = plan_of(graph(node, inputs={"x": {"shape": [-1]}})).schedule({"x": np.ones(8, np.float32)})
    opened = pool.devices[0].session
    opened.device.compile(schedule.steps[0].kernel)
    assert opened.bind(schedule) is None
    assert opened.compile(schedule) == opened.bind(schedule)


def layer(columns, dtype=F16, **more):
    return Statistics(dtype, Statistic.VARIANCE, 1, 1, 1, columns, 1, 1e-5, **more)


def lrn(*view, reach=2):
    return Window(F32, *view, reach, reach, 1, 1e-4, 0.75)


PICTURE = Image(U8, 64, 3, 224 * 224, Layout.NHWC, Layout.NCHW, conversion=Conversion(F32))
TABLE = Lookup(I8, 2**20, conversion=Conversion(I8))
INSTANCES = Statistics(F32, Statistic.VARIANCE, 8, 65536, 64, 1, 1, 1e-5)
VARIANTS = {
    # The job, and a fault in one of its programs that only certain extents or values reach.
    "opencl-head_of_a_row": (layer(1001), ["rows"], "stop[2] = {body, end}", "stop[2] = {begin, end}"),
    "opencl-sum_at_an_edge": (layer(1001, residual=True), ["rows"], "= pack_one(edge[e]);", "= 0;"),
    "opencl-widest_tile": (layer(70_000), ["rows", "DEPTH=20"], "sum += centred;", "sum += centred + 1.0f;"),
    "opencl-merge": (layer(50_000_000), ["merge"], "m.z + m.w * distance * distance", "m.z"),
    "opencl-apply": (INSTANCES, ["columns", "APPLY"], "bias.lane[l] = s.z;", "bias.lane[l] = s.y;"),
    "opencl-rescaling": (layer(768, F32), ["rows"], "epsilon * factor * factor", "epsilon"),
    "opencl-skew": (lrn(256, 1, 96, 55 * 55), ["window_strips"], ".bits &= tail", ".bits &= head"),
    "opencl-second_pass": (lrn(8, 99, 99, 8, reach=7), ["FROM_SUMS"], "block += sums[i]", "block = sums[i]"),
    "opencl-image": (PICTURE, ["image"], "+ d * GROUP >= items) return", "+ d * GROUP + 1 >= items) return"),
    "opencl-lookup": (TABLE, ["lookup"], "lane[l] = stored.lane[l]", "lane[l] = 0"),
    "gles-widest_group": (layer(2048), ["rows"], "distance = team >> 1", "distance = min(team >> 1, 32)"),
    "gles-ragged_batch": (layer(1001), ["reduce"], "lessThan(4 * i + LANES, ivec4(elements))", "bvec4(true)"),
    "gles-merge": (INSTANCES, ["MERGE"], "other.SQUARES + between", "other.SQUARES"),
    "gles-split_window": (lrn(1, 1, 5, 250_000_000), ["RESUME"], "sum += sums[quad];", ""),
    "gles-image_reversed": (PICTURE, ["image_planes"], "uniform bool reverse;", "const bool reverse = false;"),
    "gles-lookup": (TABLE, ["lookup"], "blend(block[quad], value, own_lanes(quad))", "block[quad]"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_the_trials_reach_the_variant_that_the_job_launches(plant, name):
    backend, (kernel, *fault) = name.partition("-")[0], VARIANTS[name]
    plant(backend, *fault)
    device = adapter(f"{backend}:0").open()
    try:
        if backend == "gles":
            device.limits = device.limits.with_tile(2**23)  # the least that a driver allows
        programs = device.compile(kernel).programs
        with pytest.raises(CompileError, match="known-answer check"):
            prove(device, kernel, programs)
    finally:
        device.close()


@pytest.fixture(scope="module", params=DRIVERS)
def sound(request):
    device = adapter(f"{request.param}:0").open()
    yield device
    device.close()


@pytest.mark.parametrize("seed", quick_if(lambda seed: seed < 2, range(40)))
def test_a_sound_driver_passes_whatever_the_extents_and_numbers(sound, seed):
    kernel = any_kernel(Random(seed))
    prove(sound, kernel, sound.compile(kernel).programs)


@pytest.mark.parametrize("function", quick_if(lambda function: function is EpilogueFunction.SQRT, EpilogueFunction))
def test_a_sound_driver_passes_with_each_epilogue(sound, function):
    kernel = Affine(F32, 1, 2, 3, 5, Epilogue(function, 1e30, -1e30))
    prove(sound, kernel, sound.compile(kernel).programs)
