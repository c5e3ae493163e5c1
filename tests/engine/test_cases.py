"""Runs the case list through the whole engine: parsing, passes, schedule and device. tests/backends runs kernels."""

import pytest

from normserve.backends import BACKENDS
from normserve.client import Client
from normserve.tensors import DType
from tests.backends.devices import adapter
from tests.cases import CASES
from tests.marks import each_case


@pytest.fixture(scope="module", params=BACKENDS)
def client(request):
    adapter(f"{request.param}:0")
    with Client.in_process(backends=request.param, request_seconds=600, max_rank=8) as opened:
        yield opened


# Backwards, so that this and tests/backends, when they run at once, do not compile each kernel twice.
@each_case(reversed(CASES))
def test_case(client, case):
    values = case.values()
    fields = case.request(values, data=False)
    fields |= {slot: fields[slot] | {"data": array} for slot, array in values.items()}
    if case.dtype is DType.FLOAT64 and not (verdict := client.validate(case.operator, **fields))["valid"]:
        assert client.devices()[0]["backend"] != "cpu"
        assert [problem["code"] for problem in verdict["problems"]] == ["unsupported"]
    else:
        case.check(values, client.run_once(case.operator, **fields))
