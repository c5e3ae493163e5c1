"""What is particular to inspect and repair over HTTP. test_fold.py tests the runner that they share."""

import io

import numpy as np
import pytest

pytest.importorskip("onnx")

from tests.models.float16.jobs import rows
from tests.models.norms.spellings import SHAPE, model_of


def post(server, job, model):
    np.save(sample := io.BytesIO(), rows(SHAPE, 700))
    return server.http.post(f"/v1/models/{job}", files={"model": model, "sample": sample.getvalue()}, timeout=120)


def test_a_finding_is_a_reply_and_a_repair_is_a_model(server):
    model = model_of("LayerNormalization").SerializeToString()
    found = post(server, "inspect", model)
    assert (found.status_code, found.headers["normserve-passed"]) == (200, "False")
    assert [norm["float16"] for norm in found.json()["norms"]] == ["overflows"]

    repaired = post(server, "repair", model)
    assert float(repaired.headers["normserve-float16-error-after"]) < 3e-3
    assert post(server, "inspect", repaired.content).json()["passed"]


@pytest.mark.slow
def test_a_damaged_model_is_refused(server):
    refused = post(server, "inspect", model_of("nodes").SerializeToString()[:400])
    assert (refused.status_code, "truncated" in refused.text) == (400, True)
