"""Our own kernels are right on every back end, by a bound that is tighter than the tolerance of their own tests."""

import inspect

import pytest

from normserve.check import check
from normserve.check.options import settable
from normserve.client import Client
from normserve.operators import OPERATORS
from tests.backends.devices import adapter, device_ids

TO_INT8 = {"output_dtype": "int8", "output_quantization": {"scale": 0.05, "zero_point": 3}}
CHECKS = {
    "layer_normalization": {},
    "rms_normalization": {"dtype": "bfloat16", "with_": "residual"},
    "l2_normalization": {"dtype": "uint8", **TO_INT8},
    "batch_normalization": {"dtype": "float16", "layout": "NHWC", "activation": "relu"},
    "instance_normalization": {},
    "group_normalization": {"layout": "NHWC"},
    "local_response_normalization": {},
    "fuse_batch_normalization": {"weights_format": "IOHW"},
    "image_normalization": {"dtype": "uint8", "layout": "NHWC", "rescale": 1 / 255, "output_layout": "NCHW"},
    "activation": {"activation": "gelu"},
}


def ours(client, device, operator, with_residual):
    """A kernel that names everything that the operator takes."""
    kind = OPERATORS[operator]

    def kernel(layout, quantization=None, **fields):
        for slot in (slot.name for slot in kind.slots if slot.streamed and slot.name in fields):
            described = {"dtype": fields[slot].dtype.name, "layout": layout, "quantization": quantization}
            fields[slot] = {"data": fields[slot], **described}
        return dict(client.run_once(operator, device=device, **fields))

    slots = [slot.name for slot in kind.slots if with_residual or slot.name != "residual"]
    names = [*slots, *settable(kind), "layout"]
    kernel.__signature__ = inspect.Signature(
        [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
    )
    return kernel


@pytest.fixture(scope="module", params=device_ids("cpu", "opencl", "gles"))
def client_and_device(request):
    adapter(request.param)
    with Client.in_process(backends=request.param.partition(":")[0], request_seconds=120) as client:
        yield client, request.param


@pytest.mark.slow
@pytest.mark.usefixtures("same_process")
@pytest.mark.parametrize("operator", OPERATORS)
def test_ours_is_right(client_and_device, operator):
    # PoCL compiles a kernel anew for each size of work group, which takes minutes over all the shapes.
    few_shapes = {"multiple_of": 64, "max_elements": 512} if "opencl" in client_and_device[1] else {}
    options = CHECKS[operator] | (few_shapes if operator != "image_normalization" else {})
    report = check(operator, ours(*client_and_device, operator, "with_" in options), **options)
    assert (report.verdict, report.skipped) == ("right", 0), report


@pytest.mark.slow
@pytest.mark.usefixtures("same_process")
@pytest.mark.parametrize(("arrays", "dtype"), [("numpy", "float32"), ("torch", "bfloat16")])
@pytest.mark.parametrize("operator", ["layer_normalization", "rms_normalization", "instance_normalization"])
def test_a_plans_function_is_right_in_every_convention(operator, arrays, dtype):
    pytest.importorskip(arrays)

    def kernel(input, gamma, epsilon, output):
        described = {"shape": [-1, *input.shape[1:]], "dtype": dtype}
        norm = client.function(client.configure(operator, input=described, gamma=gamma, epsilon=epsilon))
        if all(each.flags.c_contiguous if arrays == "numpy" else each.is_contiguous() for each in (input, output)):
            norm(input, out=output)
        else:  # The function takes any input, but refuses an `out` in another memory order than its result's.
            output[...] = norm(input)

    with Client.in_process(backends="cpu", request_seconds=120) as client:
        report = check(operator, kernel, arrays=arrays, dtype=dtype, with_="conventions", max_elements=2**17)
    untested = list(report.not_tested.values())
    assert (report.verdict, report.skipped, untested) == ("right", 0, ["a larger --max-elements"]), str(report)
