"""Every case on every device, against the float64 definitions. Select with, say, `-k "opencl and window"`."""

import pytest

from normserve.tensors import DType
from tests.backends.devices import hold_to, lowered
from tests.cases import CASES


def each(cases):
    # An empty tensor never reaches a device.
    return pytest.mark.parametrize("case", [case for case in cases if case.size], ids=lambda case: case.id)


@each(case for case in CASES if case.dtype is not DType.FLOAT64)
def test_case(device, case):
    hold_to(case, device)


@each(case for case in CASES if case.dtype is DType.FLOAT64)
def test_double_precision_is_right_or_refused_by_name(device, device_id, case):
    if reason := device.check(lowered(case)):
        assert not device_id.startswith("cpu")
        assert "float64" in reason
    else:
        hold_to(case, device)
