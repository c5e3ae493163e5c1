"""`Client.function`, and `out`, on NumPy and DLPack arrays.

In process, the first call with a shape takes the full run and later ones take a shortcut, so most tests call twice.
"""

import gc
import os
import sys
import tracemalloc
import types
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

from normserve import errors
from normserve.client import Client
from normserve.runtime.plan import Plan
from tests.client import plans
from tests.client.plans import CHANNELS, assert_same_bits, channels_last, configure, noise

TWICE = range(2)


class OnlyDLPack:
    def __init__(self, array, device=None):
        self.__dlpack__ = array.__dlpack__
        self.__dlpack_device__ = (lambda: device) if device else array.__dlpack_device__


@pytest.mark.parametrize("operator", plans.ALL)
def test_results_are_the_servers_bit_for_bit(either, remote, operator):
    plan = configure(either, operator)
    function = either.function(plan)
    for shape in (2, CHANNELS, 3, 5), (1, CHANNELS, 90, 101), (0, CHANNELS, 2, 2), (2, CHANNELS, 3, 5):
        x = noise(*shape)
        expected = remote.run(configure(remote, operator), x)["output"]
        for _ in TWICE:
            assert_same_bits(function(x), expected)
            assert_same_bits(function(input=x), expected)
            assert_same_bits(either.run(plan, x)["output"], expected)
            out, own, other = np.empty_like(x), x.copy(), x.copy()
            assert function(x, out=out) is out
            assert function(own, out=own) is own
            assert either.run(plan, other, out=other)["output"] is other
            for result in out, own, other:
                assert_same_bits(result, expected)
        assert_same_bits(x, noise(*shape))


@pytest.mark.parametrize(
    ("dtype", "output"), [(ml_dtypes.bfloat16, None), (np.float16, "float32"), (np.float64, None), (np.uint8, None)]
)
def test_other_dtypes(either, remote, dtype, output):
    plan, theirs = (configure(each, "batch_normalization", dtype, output_dtype=output) for each in (either, remote))
    x, function = np.abs(9 * noise(2, CHANNELS, 3, 5)).astype(dtype), either.function(plan["id"])
    for _ in TWICE:
        assert_same_bits(function(x), remote.run(theirs, x)["output"])


@pytest.mark.parametrize(
    "disguise",
    [
        np.asfortranarray,
        lambda x: x.repeat(2, -1)[..., ::2],
        lambda x: x.astype(">f4"),
        lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
        lambda x: np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
        OnlyDLPack,
    ],
    ids=["Fortran", "strided", "big-endian", "read-only", "unaligned", "DLPack"],
)
def test_any_form_of_an_array_gives_the_same_numpy_array(either, disguise):
    plan, x = configure(either, "group_normalization"), noise(2, CHANNELS, 3, 5)
    function = either.function(plan)
    expected = function(x)
    for _ in TWICE:
        for result in function(disguise(x)), either.run(plan, disguise(x))["output"]:
            assert type(result) is np.ndarray
            assert result.flags.c_contiguous
            assert_same_bits(result, expected)


@pytest.mark.parametrize("operator", plans.ALL)
def test_a_channels_last_view_comes_back_channels_last(either, remote, operator):
    plan, x = configure(either, operator), channels_last(noise(2, CHANNELS, 30, 5))
    function, expected = either.function(plan), remote.run(configure(remote, operator), x.copy())["output"]
    for _ in TWICE:
        own = x.copy("K")
        for result in function(x), function(own, out=own), either.run(plan, x)["output"]:
            assert result.strides == x.strides
            np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-5)
    assert either.run(plan, x, verify=True).within_tolerance


@pytest.mark.parametrize("operator", plans.PLANAR)
def test_a_channels_last_view_runs_on_the_nhwc_kernel(local, remote, operator):
    x = noise(2, 30, 5, CHANNELS)
    expected = remote.run(configure(remote, operator, layout="NHWC"), x)["output"]
    function = local.function(configure(local, operator))
    for _ in TWICE:
        assert_same_bits(function(x.transpose(0, 3, 1, 2)).transpose(0, 2, 3, 1), expected)


@pytest.mark.parametrize("arrange", [np.asarray, channels_last, OnlyDLPack])
def test_nothing_is_copied_in_process(local, arrange):
    function = local.function(configure(local, "group_normalization"))
    function(arrange(noise(1, CHANNELS, 128, 128)))
    x = arrange(noise(2, CHANNELS, 128, 128))
    tracemalloc.start()
    for _ in TWICE:
        function(x, out=x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**18  # a quarter of the array


def test_a_known_shape_is_not_checked_again(local, monkeypatch):
    plan, x = plans.add_and_norm(local), noise(3, CHANNELS)
    function, only = local.function(plan), local.function(configure(local, "activation"))
    image = channels_last(noise(1, CHANNELS, 2, 2))
    calls = (
        lambda: function(x, residual=x)["output"],
        lambda: local.run(plan, {"input": x, "residual": x})["sum"],
        lambda: only(image),
    )
    expected = [call() for call in calls]
    monkeypatch.delattr(Plan, "schedule")
    for call, result in zip(calls, expected, strict=True):
        assert_same_bits(call(), result)


def test_several_tensors_go_by_name(either, remote):
    function, x, residual = either.function(plans.add_and_norm(either)), noise(5, CHANNELS), noise(5, CHANNELS, seed=1)
    expected = remote.run(plans.add_and_norm(remote), {"input": x, "residual": residual})
    for _ in TWICE:
        results = [function(input=x, residual=residual), function(x, residual=residual)]
        results.append(function({"residual": residual, "input": x}))
        # Each output lies on its own input, and then on the other's.
        for names in ("output", "sum"), ("sum", "output"):
            out = dict(zip(names, (x.copy(), residual.copy()), strict=True))
            assert function(input=out[names[0]], residual=out[names[1]], out=out) is out
            results.append(out)
        results.append(function(input=x, residual=(own := residual.copy()), out={"sum": own}))
        assert results[-1]["sum"] is own
        for result in results:
            assert_same_bits(result["output"], expected["output"])
            assert_same_bits(result["sum"], expected["sum"])
        both = x.copy()
        assert_same_bits(function(input=both, residual=both, out={"output": both})["sum"], 2 * x)


@pytest.mark.parametrize("name", ["a", "b", "x"])
def test_a_graph_can_write_any_output_over_its_input(either, remote, name):
    function, x = either.function(plans.branching_graph(either)), noise(4, CHANNELS)
    expected = remote.run(plans.branching_graph(remote), x)
    for _ in TWICE:
        results = function(own := x.copy(), out={name: own})
        assert results[name] is own
        for key in expected:
            assert_same_bits(results[key], expected[key])


def _read_only(array):
    array.flags.writeable = False
    return array


BAD_OUT = {
    "shape_mismatch": lambda x, room: np.zeros(x.size, x.dtype),
    "dtype_mismatch": lambda x, room: np.zeros(x.shape, np.int32),
    "dtype_mismatch swapped": lambda x, room: np.zeros(x.shape, ">f4"),
    "layout_mismatch": lambda x, room: np.zeros(x.shape, x.dtype, "F"),
    "layout_mismatch channels last": lambda x, room: channels_last(np.zeros_like(x)),
    "read_only": lambda x, room: _read_only(np.zeros_like(x)),
    "overlapping_memory after": lambda x, room: room[2 * x.size - 1 :][: x.size].reshape(x.shape),
    "overlapping_memory before": lambda x, room: room[1:][: x.size].reshape(x.shape),
    "wrong_type": lambda x, room: x.tolist(),
    "unknown_field": lambda x, room: {"result": np.zeros_like(x)},
}


@pytest.mark.parametrize("problem", BAD_OUT)
def test_a_bad_out_is_refused_and_nothing_is_written(either, problem):
    plan, room = configure(either, "activation"), noise(3 * CHANNELS * 6)
    x, before = room.reshape(3, 1, CHANNELS, 2, 3)[1], room.copy()
    function, out = either.function(plan), BAD_OUT[problem](x, room)
    untouched = np.array(out)
    for call in function, lambda x, out: function(input=x, out=out), lambda x, out: either.run(plan, x, out=out):
        call(x, out=room.copy().reshape(3, *x.shape)[0])  # A shortcut now exists for a good out of this form.
        with pytest.raises(errors.Invalid) as raised:
            call(x, out=out)
        assert [(each.code, each.field) for each in raised.value.problems] == [(problem.split()[0], "out")]
        assert_same_bits(room, before)
        assert isinstance(out, dict) or np.array_equal(out, untouched)


def test_outputs_must_not_overlap_each_other_and_one_bad_output_stops_all(either):
    function, x = either.function(plans.add_and_norm(either)), noise(2, CHANNELS)
    good = np.zeros_like(x)
    function(input=x, residual=x, out={"output": good.copy(), "sum": good.copy()})
    for out in {"output": good, "sum": good}, {"output": good, "sum": good[:1].copy()}, good:
        with pytest.raises(errors.Invalid, match="out"):
            function(input=x, residual=x, out=out)
    assert not good.any()


@pytest.mark.parametrize(
    ("value", "words"),
    [
        ([[1.0] * CHANNELS], "is a list; pass a NumPy array"),
        (None, "is a NoneType"),
        (OnlyDLPack(np.ones(1), device=(2, 0)), "OnlyDLPack that is not in the host's memory; copy it to the CPU"),
        (np.ones((1, CHANNELS)), "float64, but the plan takes float32"),
        (np.ones((1, CHANNELS), np.uint8), "uint8, but the plan takes float32"),
        (np.ones((1, CHANNELS), np.int64), "int64; convert it"),
        (np.ones(CHANNELS, np.float32), "add the batch axis"),
    ],
)
def test_a_wrong_input_is_named(either, value, words):
    function = either.function(either.configure("l2_normalization", input={"shape": [-1, CHANNELS]}))
    with pytest.raises(errors.Invalid, match=words):
        function(value)


def test_wrong_arguments_are_named(either):
    function, x = either.function(plans.add_and_norm(either)), noise(1, CHANNELS)
    for arguments, named, words in (
        ([x], {}, "open tensors are"),
        ([], {"input": x}, "residual is required"),
        ([], {"input": x, "residul": x}, "did you mean"),
    ):
        with pytest.raises(errors.Invalid, match=words):
            function(*arguments, **named)
    with pytest.raises(errors.NotFound):
        either.function("no-such-plan")
    with pytest.raises(errors.Unavailable, match="absent"):
        either.function(plans.add_and_norm(either), device="opencl:99")(input=x, residual=x)


def test_a_result_stays_the_callers_for_as_long_as_any_view_of_it_lives(local):
    function = local.function(local.configure("activation", input={"shape": [-1]}, activation="abs"))
    views = [function(np.full(50_000, -index, np.float32))[5:].view(np.uint8) for index in range(20)]
    assert [set(view.view(np.float32)) for view in views] == [{index} for index in range(20)]


def test_threads_share_a_function(either):
    function = either.function(configure(either, "instance_normalization"))
    inputs = [noise(1, CHANNELS, side, 64, seed=seed) for side in (1, 3, 100) for seed in range(4)]
    expected = [either.run(configure(either, "instance_normalization"), x)["output"].tobytes() for x in inputs]
    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(lambda x: function(x).tobytes(), inputs * 15)) == expected * 15


def _name_plan(client, activation, size=2):
    return client.configure("activation", input={"shape": [size]}, activation=activation, name="changing", replace=True)


def test_in_process_a_function_outlives_its_plan_and_its_client_object():
    client, x = Client.in_process(backends="cpu"), np.float32([-1, 2])
    first = _name_plan(client, "relu")
    used, unused = client.function("changing"), client.function(first)
    used(x)
    _name_plan(client, "abs")
    with pytest.raises(errors.Conflict):
        client.function(first)
    assert used(x).tolist() == [0, 2]
    client.delete("changing")
    del client
    gc.collect()
    assert used(x).tolist() == unused(x).tolist() == [0, 2]


def test_over_http_a_function_refuses_to_run_another_plan(remote):
    function, x = remote.function(_name_plan(remote, "relu")), np.float32([-1, 2])
    for size in 2, 3:
        _name_plan(remote, "abs", size)
        with pytest.raises(errors.Conflict, match="replaced"):
            function(x, out=x)
    _name_plan(remote, "relu")
    assert function(x).tolist() == [0, 2]
    remote.delete("changing")
    with pytest.raises(errors.NotFound):
        function(x)
    assert x.tolist() == [-1, 2]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_function_raises_in_a_forked_child_and_once_its_client_is_closed():
    with Client.in_process(backends="cpu") as client:
        function, x = client.function(_name_plan(client, "relu")), np.float32([-1, 2])
        function(x)
        if not (child := os.fork()):
            try:
                function(x)
            except errors.Unavailable as error:
                os._exit(0 if "fork" in error.detail else 1)
            os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
    with pytest.raises(errors.Unavailable, match="closed"):
        function(x)


def open_fuse(client):
    vectors = {slot: {"shape": [-1]} for slot in ("mean", "var")}
    fields = {"epsilon": 1e-5, "weights_format": "OIHW", "gamma": noise(CHANNELS)}
    return client.configure("fuse_batch_normalization", weights={"shape": [-1] * 4}, **vectors, **fields)


def test_parameters_may_change_with_each_call_of_a_known_shape(local, remote, monkeypatch):
    rng = np.random.default_rng(0)
    shapes = {"weights": (CHANNELS, 3, 3, 3), "mean": CHANNELS, "var": CHANNELS}
    calls = [{name: rng.random(shape, np.float32) for name, shape in shapes.items()} for _ in range(3)]
    expected = [remote.function(open_fuse(remote))(**tensors) for tensors in calls]
    function = local.function(open_fuse(local))
    function(**calls[0])
    monkeypatch.delattr(Plan, "schedule")
    for results, right in zip([function(**tensors) for tensors in calls], expected, strict=True):
        assert list(results) == ["fused_weights", "fused_bias"]
        for name, array in results.items():
            assert_same_bits(array, right[name])


def test_out_may_take_a_derived_output_but_not_part_of_a_parameter(local):
    function, weights = local.function(open_fuse(local)), noise(CHANNELS, 3, 3, 3)
    mean, var, target = noise(CHANNELS), np.ones(CHANNELS, np.float32), np.zeros_like(weights)
    expected = function(weights, mean=mean, var=var)["fused_bias"]
    for _ in TWICE:
        function(weights, mean=mean, var=var, out={"fused_bias": (bias := np.zeros_like(mean))})
        assert_same_bits(bias, expected)
        function(weights, mean=mean, var=var, out={"fused_weights": target})
    with pytest.raises(errors.Invalid, match="part of mean"):
        function(weights, mean=target.reshape(-1)[:CHANNELS], var=var, out={"fused_weights": target})


def test_a_numpy_run_is_repeated_while_another_thread_is_importing_pytorch(local, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", types.ModuleType("torch"))
    function = local.function(local.configure("activation", input={"shape": [-1]}, activation="abs"), device="cpu")
    for _ in TWICE:
        assert function(-np.ones(2, np.float32)).tolist() == [1, 1]


def test_a_masked_value_is_never_taken_for_data(either):
    plan = either.configure("l2_normalization", input={"shape": [-1, 2]})
    function, x = either.function(plan), np.array([[3, 4]], np.float32)
    masked = np.ma.array(x, mask=[[False, True]])
    for _ in TWICE:
        assert_same_bits(function(np.ma.array(x)), function(x))
        for call in lambda: function(masked), lambda: either.run(plan, masked), lambda: function(x, out=masked):
            with pytest.raises(errors.Invalid, match=r"masked values.*\.filled"):
                call()


def test_a_tensor_that_is_given_twice_is_refused(either):
    function, x = either.function(plans.add_and_norm(either)), noise(1, CHANNELS)
    assert_same_bits(function({"input": x}, residual=x)["sum"], x + x)
    with pytest.raises(errors.Invalid, match="pass each once"):
        function({"input": x, "residual": x}, residual=-x)


def test_an_interrupt_of_a_repeated_call_leaves_numpys_warnings_on(local, monkeypatch):
    function, ones = local.function(open_fuse(local)), np.ones(CHANNELS, np.float32)
    tensors, before = {"weights": noise(CHANNELS, 3, 3, 3), "mean": ones, "var": ones}, np.geterr()
    function(**tensors)

    def interrupted(*_):
        raise KeyboardInterrupt

    with np.errstate(), monkeypatch.context() as patch:
        patch.setattr(np.errstate, "__exit__", interrupted)
        with pytest.raises(KeyboardInterrupt):
            function(**tensors)
        assert np.geterr() == before
