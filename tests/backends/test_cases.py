"""Every case on every device, against the float64 definitions. Select with, say, `-k "opencl and window"`."""

from normserve.tensors import DType
from tests.backends.devices import hold_to, lowered
from tests.cases import CASES
from tests.marks import each_case

NOT_EMPTY = [case for case in CASES if case.size]
"""An empty tensor never reaches a device."""


@each_case(case for case in NOT_EMPTY if case.dtype is not DType.FLOAT64)
def test_case(device, case):
    hold_to(case, device)


@each_case(case for case in NOT_EMPTY if case.dtype is DType.FLOAT64)
def test_double_precision_is_right_or_refused_by_name(device, device_id, case):
    if reason := device.check(lowered(case)):
        assert not device_id.startswith("cpu")
        assert "float64" in reason
    else:
        hold_to(case, device)
