"""Every case on every device, against the float64 definitions. Select with, say, `-k "opencl and window"`."""

import pytest

from normserve.tensors import DType
from tests.backends.devices import borrows, run, same_bits
from tests.cases import CASES


def each(cases):
    # An empty tensor never reaches a device.
    return pytest.mark.parametrize("case", [case for case in cases if case.size], ids=lambda case: case.id)


def lowered(case, values):
    return case.model.lower(case.descriptors(values))


def hold_to(case, device):
    values = case.values()
    (_, data), *rest = values.items()
    kernel, parameters = lowered(case, values), dict(rest)
    assert device.check(kernel) is None
    launch, table = device.compile(kernel), case.model.coefficients(parameters, case.dtype)
    derived = {name: case.dtype.compute.round(value) for name, value in case.model.derive(parameters).items()}

    ways = [{}] + [{"lend": True}] * borrows(device) + [{"in_place": True, "lend": True}] * kernel.in_place
    checked = None
    for way in ways:
        print(kernel, way)
        result = run(device, launch, data, table, **way)
        if checked is None or not same_bits(result, checked):
            case.check(values, {case.model.results[0]: result, **derived})
            checked = result


@each(case for case in CASES if case.dtype is not DType.FLOAT64)
def test_case(device, case):
    hold_to(case, device)


@each(case for case in CASES if case.dtype is DType.FLOAT64)
def test_double_precision_is_right_or_refused_by_name(device, device_id, case):
    if reason := device.check(lowered(case, case.values())):
        assert not device_id.startswith("cpu")
        assert "float64" in reason
    else:
        hold_to(case, device)
