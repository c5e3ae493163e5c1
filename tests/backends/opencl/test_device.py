"""GroupLimits, memory, threads and faults."""

import gc
import math
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pyopencl as cl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from normserve.backends.base import CompileError, DeviceFault, OutOfDeviceMemory
from normserve.backends.buffer_pool import size_class
from normserve.backends.opencl import affine, programs, transfers
from normserve.backends.opencl.device import dispatches_of
from normserve.backends.opencl.dispatch import MAX_ELEMENTS, GroupLimits, divisor
from normserve.kernels import Affine, Conversion, Image, Lookup, Statistic, Statistics, Window
from normserve.tensors import DType, Layout
from tests.backends.devices import adapter
from tests.backends.opencl.variants import batch, group, layer, lrn, verify

F32, F16 = DType.FLOAT32, DType.FLOAT16


@settings(derandomize=True, max_examples=500)
@given(st.integers(1, MAX_ELEMENTS), st.integers(0, 2**31 - 1))
def test_multiplying_and_shifting_divides_exactly(d, n):
    _, multiplier, shift, _ = map(int, divisor(d))
    for each in (n, n // d * d, max(n // d * d - 1, 0), 2**31 - 1):
        assert ((each * multiplier >> 32) + each) % 2**32 >> shift == each // d


def test_extents_do_not_multiply_programs():
    def structures(count):
        extents = (2 ** np.random.default_rng(0).uniform(0, 7.5, (count, 4))).astype(int).tolist()
        kernels = [
            kernel
            for a, b, c, d in extents
            for kernel in (
                Affine(F16, a, b, c, d),
                Window(F16, a, b, c, d, 2, 2, a, b, 1 / c),
                Statistics(F16, Statistic.VARIANCE, a, 1, b, c * d, c, 1 / d),
                Statistics(F16, Statistic.VARIANCE, a, b * c, d, 1, 1, 1 / d),
                Image(DType.UINT8, a, b + 1, c * d, Layout.NHWC, Layout.NCHW, conversion=Conversion(DType.INT8, a, b)),
                Lookup(DType.INT8, a * b),
            )
        ]
        return {
            dispatch.structure for kernel in kernels for dispatch in dispatches_of(kernel, GroupLimits(1024, 49152))
        }

    assert len(structures(3000)) < 110


def test_the_largest_tensors_keep_every_index_below_what_divides_exactly():
    rng = np.random.default_rng(0)
    for _ in range(2000):
        shape = rng.choice([1, 1, 2, 3, 5, 9, 33, 257], 4).tolist()
        shape[rng.integers(4)] *= MAX_ELEMENTS // math.prod(shape)
        dtype, reach = [F32, F16][rng.integers(2)], int(rng.integers(6))
        for kernel in (
            Affine(dtype, *shape),
            Window(dtype, *shape, reach, reach, 1, 1, 1),
            Statistics(dtype, Statistic.VARIANCE, *shape, 1, 0),
            Image(dtype, shape[0], shape[1], shape[2] * shape[3], Layout.NHWC, Layout.NCHW),
        ):
            for dispatch in dispatches_of(kernel, GroupLimits(1024, 49152)):
                assert dispatch.items + dispatch.structure.group <= 2**31, kernel


def test_check_names_what_is_too_large(fresh):
    assert "cpu" in fresh.check(Affine(DType.FLOAT64, 1, 1, 1, 1))
    assert f"{MAX_ELEMENTS + 1:,} elements" in fresh.check(Affine(F16, 1, 1, 1, MAX_ELEMENTS + 1))
    fresh._largest = 4000
    assert fresh.check(Affine(F32, 1, 1, 1, 1000)) is None
    tensor, table, scratch = (
        Affine(F32, 1, 1, 1, 1001),
        Affine(F32, 1, 1, 400, 1),
        Window(F16, 1, 40, 40, 1, 9, 9, 1, 1, 1),
    )
    for kernel, needed in ((tensor, "4,004"), (table, "4,800"), (scratch, "6,400")):
        assert f"{needed} bytes, and this device allows 4,000" in fresh.check(kernel)
    with pytest.raises(OutOfDeviceMemory, match="4,001 bytes"):
        fresh.allocate(4001)


def test_memory_is_reused_within_a_cap(fresh):
    fresh.pool.cap = 10_000
    first = fresh.allocate(4000)
    memory = first.memory
    first.release()
    first.release()
    again, other = fresh.allocate(3990), fresh.allocate(3990)
    assert again.memory is memory is not other.memory
    for buffer in (again, other, fresh.allocate(4000), fresh.allocate(20_000)):
        buffer.release()
    assert fresh.pool.idle_bytes == 2 * size_class(4000)
    late = fresh.allocate(100)
    fresh.trim()
    assert fresh.pool.idle_bytes == 0
    fresh.close()
    late.release()
    assert fresh.pool.idle_bytes == 0


def test_pinned_memory_outlives_its_device():
    found = adapter("opencl:0")
    device = found.open()
    assert (device.pin(1000) is None) == found.emulated
    view = device.transfers.pin(1_000_000)[5:]
    view[:] = 7
    device.close()
    del device
    gc.collect()
    assert (view == 7).all()


def test_pageable_memory_is_staged_in_pieces_and_pinned_memory_is_not(fresh, monkeypatch):
    monkeypatch.setattr(transfers, "STAGE_BYTES", 1000)
    fresh.transfers = transfers.Transfers(fresh.queue.context, stagers=3)
    sent = np.random.default_rng(0).integers(0, 256, 20_001, np.uint8)
    buffer, pinned, back = fresh.allocate(sent.size), fresh.transfers.pin(30_000)[: sent.size], np.zeros_like(sent)
    buffer.write(sent)
    buffer.read(back)
    assert (back == sent).all()
    monkeypatch.delattr(transfers.Transfers, "_stage")
    gc.collect()
    buffer.read(pinned)
    assert (pinned == sent).all()
    with pytest.raises(AttributeError):
        buffer.read(back)


def test_closing_ends_the_stagers_and_a_later_transfer_is_still_made(fresh, monkeypatch):
    monkeypatch.setattr(transfers, "STAGE_BYTES", 1000)
    before = set(threading.enumerate())
    fresh.transfers = transfers.Transfers(fresh.queue.context, stagers=3)
    sent, back = np.arange(20_000).astype(np.uint8), np.zeros(20_000, np.uint8)
    buffer = fresh.allocate(sent.size)
    buffer.write(sent)
    stagers = set(threading.enumerate()) - before
    fresh.close()
    for stager in stagers:
        stager.join(10)
    assert {stager.is_alive() for stager in stagers} == {False}
    buffer.read(back)
    assert (back == sent).all()


@pytest.mark.usefixtures("fresh")
def test_a_hung_transfer_blocks_neither_close_nor_exit():
    script = """
import threading
import numpy as np
from normserve.backends import discover
from normserve.backends.opencl.transfers import STAGE_BYTES, Transfers

device, hung = discover("opencl", 1)[0].open(), threading.Event()
device.transfers = Transfers(device.queue.context, stagers=2)
device.transfers._write_staged = lambda *_: (hung.set(), threading.Event().wait())
host = np.zeros(2 * STAGE_BYTES, np.uint8)
threading.Thread(target=device.allocate(host.size).write, args=(host,), daemon=True).start()
hung.wait()
device.close()"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=30)


def test_little_of_the_hosts_memory_is_kept_idle(fresh):
    if not adapter("opencl:0").emulated:
        pytest.skip("the first device has memory of its own")
    for buffer in [fresh.allocate(2**25) for _ in range(4)]:
        buffer.release()
    assert 0 < fresh.pool.idle_bytes <= 2**26


@pytest.mark.slow
def test_threads_that_share_programs_and_scratch_memory_get_their_own_results(fresh):
    jobs = [job for n in range(2, 10) for job in (batch((n, 5, 7, 7)), group((n, 37, 40), "NHWC", 8))] * 5
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda job: verify(fresh, *job.draw(F32), Layout(job.layout)), jobs))


def test_a_kernel_that_allows_fewer_work_items_than_its_device_is_planned_again(fresh, monkeypatch):
    prepare, used = programs.Programs.compile, set()

    def modest(self, dispatch):
        if dispatch.structure.group <= 4:
            used.add(dispatch.structure.files[-1])
            return prepare(self, dispatch)
        return SimpleNamespace(fits=False)

    monkeypatch.setattr(programs.Programs, "compile", modest)
    for job in (layer((3, 777)), lrn((1, 2, 9, 10), type="in_map_2d")):
        verify(fresh, *job.draw(F16))
    assert used == {"rows", "merge", "window_loop"}


@pytest.mark.slow
@pytest.mark.parametrize("in_this_process", [False, True])
def test_a_failed_build_gives_the_compilers_log_and_is_not_repeated(fresh, monkeypatch, in_this_process):
    if in_this_process:
        fresh._programs._pocl = None
    kernel = Affine(F32, 1, 1, 1, 1)
    [dispatch] = affine.dispatches(kernel, fresh.limits)
    spoiled = replace(dispatch.structure, macros=("PLANES", "ABS", "look_up=int"))
    monkeypatch.setattr(affine, "dispatches", lambda *_: [replace(dispatch, structure=spoiled)])
    for attempt in (fresh.compile, fresh.bind):
        with pytest.raises(CompileError, match=r"(?s)compile affine.cl.*error"):
            attempt(kernel)
    verify(fresh, *layer((5, 776)).draw(F32))


def test_a_failed_transfer_is_a_fault(fresh):
    with pytest.raises(DeviceFault, match="upload 1,000 bytes"):
        fresh.allocate(16).write(np.zeros(1000, np.uint8))


@pytest.mark.parametrize(("code", "kind"), [(-4, OutOfDeviceMemory), (-6, OutOfDeviceMemory), (-5, DeviceFault)])
def test_a_failed_launch_is_translated_and_returns_its_scratch_memory(fresh, monkeypatch, code, kind):
    launch, buffer = fresh.compile(group((2, 37, 40), "NHWC", 8).lower(F32)), fresh.allocate(16)

    def fail(*_):
        raise cl.RuntimeError(cl._cl._ErrorRecord(routine="clEnqueueNDRangeKernel", code=code, msg=""))

    monkeypatch.setattr(programs.Program, "enqueue", fail)
    with pytest.raises(kind, match="launch"):
        launch([buffer, buffer], [buffer])
    assert fresh.pool.idle_bytes
