"""The files in samples/ and the digests in released_digests.json come from releases, and never change.

A new operator, attribute or format adds its own.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors
from pydantic import create_model

from normserve.codecs.limits import TensorLimits
from normserve.engine.requests.build import build_operator
from normserve.operators import OPERATORS
from normserve.runtime import document
from normserve.runtime.plan import Plan
from normserve.tensors import Descriptor
from tests.runtime.running import open_pool, plan_of, run

SAMPLES = Path(__file__).with_name("samples")
REQUESTS = sorted(SAMPLES.glob("*.json"))
RELEASED = json.loads(Path(__file__).with_name("released_digests.json").read_text())


def stored(request):
    return request.with_suffix(".safetensors").read_bytes()


@pytest.fixture(scope="module")
def pool():
    yield (opened := open_pool(enabled=["cpu"]))
    opened.close()


@pytest.mark.parametrize("file", REQUESTS, ids=lambda file: file.stem)
def test_a_released_plan_opens_whole_and_runs(pool, file):
    sample = json.loads(file.read_text())
    plan = Plan(*document.decode(stored(file)))
    assert plan.digest == sample["digest"]
    inputs = {name: np.array(x, plan.graph.inputs[name].dtype.numpy) for name, x in sample["inputs"].items()}
    outputs = run(pool, "cpu", plan, inputs)
    assert outputs.keys() == sample["outputs"].keys()
    for name, expected in sample["outputs"].items():
        np.testing.assert_allclose(outputs[name].astype(float), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", ["graph", "image", "integers", "residuals"])
def test_the_same_request_still_has_the_released_digest(name):
    sample = json.loads((SAMPLES / f"format-1-{name}.json").read_text())
    assert plan_of(sample["request"]).digest == sample["digest"]


def test_the_samples_cover_every_format_and_operator():
    headers = [safetensors.safe_open(file.with_suffix(".safetensors"), "np").metadata() for file in REQUESTS]
    documents = [json.loads(header["normserve.plan"]) for header in headers]
    assert {found["format"] for found in documents} == set(range(1, document.FORMAT + 1))
    assert {node["operator"] for found in documents for node in found["nodes"]} == set(OPERATORS)


@pytest.mark.parametrize("file", REQUESTS, ids=lambda file: file.stem)
def test_a_damaged_file_never_opens_as_a_different_plan(file):
    whole = stored(file)
    meaning = Plan(*document.decode(whole)).describe("")
    for at in range(0, len(whole), max(1, len(whole) // 700)):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            try:
                opened = document.decode(damaged)
            except document.DamagedPlan:
                continue
            assert Plan(*opened).describe("") == meaning


def test_a_later_format_is_refused_as_such():
    with pytest.raises(document.DamagedPlan, match="format 9"):
        document.decode(stored(SAMPLES / "format-1-graph.json").replace(b'format\\": 1', b'format\\": 9'))


def released_plan(name):
    request = RELEASED[name]["request"]
    parsed = build_operator(OPERATORS[request["operator"]], request, TensorLimits())
    return Plan(parsed.graph, parsed.options.device)


def file_of(plan):
    return b"".join(document.encode(plan.graph, plan.device, plan.digest))


@pytest.mark.parametrize("name", RELEASED)
def test_digests_are_stable_and_a_plan_round_trips_through_its_file_and_its_header(name):
    plan = released_plan(name)
    assert plan.digest == RELEASED[name]["digest"]
    whole = file_of(plan)
    header = whole[: document.header_size(whole[:8], len(whole))]
    assert Plan(*document.decode(whole)).describe("") == plan.describe("")
    assert Plan(*document.decode_header(header, len(whole))).describe("") == plan.describe("")


def test_every_operator_has_a_pinned_digest():
    assert {pinned["request"]["operator"] for pinned in RELEASED.values()} == set(OPERATORS)


@pytest.mark.parametrize("kind", OPERATORS.values(), ids=OPERATORS)
def test_the_format_implies_a_value_for_each_attribute_with_a_default(kind):
    defaults = {name for name, field in kind.model_fields.items() if not (field.is_required() or field.default is None)}
    assert defaults == set(document.IMPLIED_ATTRIBUTES.get(kind.operator, ()))


def test_a_new_field_in_the_apis_descriptor_damages_no_plan(monkeypatch):
    to_json = Descriptor.to_json
    monkeypatch.setattr(Descriptor, "to_json", lambda self: to_json(self) | {"strides": None})
    assert document.decode(stored(SAMPLES / "format-1-graph.json"))[2].startswith("f71968c7")
    assert released_plan("batch").digest == RELEASED["batch"]["digest"]


def test_a_changed_default_changes_no_stored_plan(monkeypatch):
    whole = file_of(released_plan("l2"))
    changed = create_model("Changed", __base__=OPERATORS["l2_normalization"], axis=(int, 1))
    monkeypatch.setitem(OPERATORS, "l2_normalization", changed)
    graph, _, digest = document.decode(whole)
    assert (graph.nodes[0].operator.axis, digest) == (-1, RELEASED["l2"]["digest"])
    assert document.decode(stored(SAMPLES / "format-1-graph.json"))[2].startswith("f71968c7")


def test_a_damaged_header_never_describes_a_different_plan():
    plan = released_plan("batch-float64")
    whole, refused = file_of(plan), 0
    for at in range(document.header_size(whole, len(whole))):
        try:
            opened = document.decode_header(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :], len(whole))
        except document.DamagedPlan:
            refused += 1
        else:
            assert Plan(*opened).describe("") == plan.describe("")
    assert refused > 500


@pytest.mark.parametrize("file", REQUESTS, ids=lambda file: file.stem)
def test_a_released_header_is_read_and_shows_a_file_of_the_wrong_size(file):
    whole = stored(file)
    assert document.decode_header(whole, len(whole))[1:] == document.decode(whole)[1:]
    for size in (len(whole) - 1, len(whole) + 1):
        with pytest.raises(document.DamagedPlan):
            document.decode_header(whole, size)


def test_an_operator_of_a_later_release_is_named(monkeypatch):
    monkeypatch.delitem(OPERATORS, "l2_normalization")
    with pytest.raises(document.DamagedPlan, match="'l2_normalization', which this release does not know"):
        document.decode(stored(SAMPLES / "format-1-graph.json"))
