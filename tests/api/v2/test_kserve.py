import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.api.v2.models import assert_equal, normalized, sample

PYTHON = os.environ.get("KSERVE_PYTHON")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PYTHON, reason="set KSERVE_PYTHON to the python of an environment with kserve"),
]

GIVEN = {datatype: sample(datatype) for datatype in ("FP32", "FP64", "FP16")} | {
    "special": np.array([[np.nan, 1.5]], np.float32),
    "huge": np.full((1, 3, 5), 3e38, np.float32),
}


@pytest.fixture(scope="module")
def found(v2_server, tmp_path_factory):
    folder, script = tmp_path_factory.mktemp("kserve"), Path(__file__).with_name("kserve_calls.py")
    np.savez(folder / "given.npz", **GIVEN)
    subprocess.run([PYTHON, script, v2_server.url, "given.npz", "found.npz"], cwd=folder, check=True, timeout=180)
    with np.load(folder / "found.npz") as arrays:
        return dict(arrays)


def test_health(found):
    assert found["health"].tolist() == [True, True]
    assert found["ready"].tolist() == [True, False]


@pytest.mark.parametrize("case", ["json-FP32", "json-FP64", "binary-FP32", "binary-FP64", "binary-FP16"])
def test_plans(found, case):
    assert_equal(found[case], normalized(GIVEN[case[-4:]]))


@pytest.mark.parametrize("form", ["json", "binary"])
def test_graphs(found, form):
    assert_equal(found[f"{form}-bn"], normalized(GIVEN["FP32"]))
    assert_equal(found[f"{form}-act"], np.maximum(normalized(GIVEN["FP32"]), 0))


def test_non_finite_numbers_in_json(found):
    assert_equal(found["special"], GIVEN["special"])
    assert np.isposinf(found["overflow"][0, :, 0]).tolist() == [False, True, False]


def test_errors_keep_their_text(found):
    assert "input is float64, but the plan takes float32" in str(found["error"])
