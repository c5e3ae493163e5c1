import json as standard

import numpy as np
import pytest

from normserve.codecs import bulk_json, json
from normserve.codecs.limits import TensorLimits
from normserve.errors import Invalid
from normserve.tensors import DType


def plain(value):
    """A document as the standard library would give it."""
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list) and value and isinstance(value[0], bulk_json.LargeArray):
        return json.read_elements("data", value, DType.FLOAT64, None, TensorLimits()).tolist()
    return list(map(plain, value)) if isinstance(value, list) else value


@pytest.fixture
def small_slices(monkeypatch):
    monkeypatch.setattr(bulk_json, "_LARGE_FROM", 8)
    monkeypatch.setattr(bulk_json, "_MOST_EXTENTS", 0)
    return lambda size: monkeypatch.setattr(bulk_json, "_SLICE", size)


@pytest.mark.parametrize("shape", [(30_000,), (1, 30_000), (30_000, 1), (2, 3, 50, 101), (1, 1, 9000, 1, 2)])
@pytest.mark.parametrize("style", [{}, {"separators": (",", ":")}, {"indent": 1}])
def test_tensors_are_read_as_the_standard_library_reads_them(shape, style):
    rng = np.random.default_rng(0)
    x, whole = rng.standard_normal(shape) * 10.0 ** rng.integers(-30, 30, shape), rng.integers(-9, 9, 5000)
    document = {"inputs": [{"shape": shape, "data": x.tolist()}], "mean": whole.tolist(), "outputs": ["y"]}
    text = standard.dumps(document, **style).encode()
    parsed = bulk_json.parse(text)
    assert parsed["inputs"][0]["data"][0].shape == shape
    assert plain(parsed) == standard.loads(text)


@pytest.mark.parametrize(
    "array",
    [
        *(f"[[1, 2], [3, {odd}]]" for odd in ("true", "null", "NaN", '"NaN"', "1e999", "[4]", "{}", "", "4 5", "04")),
        *("[[1, 2], [3]]", "[[1], [2, 3]]", "[[1], [], [2]]", "[[1, ]2, [3, 4]]", "[1[, 2], [3, 4]]", "[1, 2, 3, 4,]"),
        *("[[], [], []]", "[[1, 2], [3, 4]", "[1, 2, 3, 4]]", "[1, 2], [3, 4]", "[[1], 2, [3]]"),
    ],
)
def test_anything_but_a_regular_array_of_numbers_is_left_to_the_normal_parser(small_slices, array):
    for size in range(1, 20):
        small_slices(size)
        assert bulk_json.parse(b'{"x": [[1, 2], [3, 4]]}')
        parsed = bulk_json.parse(b'{"x": %b}' % array.encode())
        assert parsed is None or not isinstance(parsed["x"][0], bulk_json.LargeArray)


def test_an_array_inside_a_string_stays_text(small_slices):
    assert bulk_json.parse(rb'{"name": "a\": [1, 2, 3, 4, 5]"}') is None


def test_damaged_text_is_declined_or_read_as_the_standard_library_reads_it(small_slices):
    rng, taken = np.random.default_rng(1), 0
    whole = b'{"a": [[[1.5, -2], [3e2, 4]], [[5, 6], [7, 8]]], "b": {"data": [[1], [2], [3]]}, "c": ["d"]}'
    for _ in range(20_000):
        small_slices(int(rng.integers(1, 30)))
        text = bytearray(whole)
        for at in rng.integers(len(text) - 3, size=rng.integers(1, 4)):
            text[at : at + rng.integers(2)] = bytes(rng.choice(list(b'[[]],, 1.e-"}\\'), rng.integers(2)).tolist())
        if (parsed := bulk_json.parse(bytes(text))) is not None:
            assert plain(parsed) == standard.loads(text), text
            taken += 1
    assert taken > 1000


def test_the_rules_on_elements_still_hold():
    data = bulk_json.parse(standard.dumps({"x": [[1.5] * 3000, [1.5] * 2999 + [1e5]]}).encode())["x"]
    with pytest.raises(Invalid, match=r"x\[1\]\[2999\] is too large for float16"):
        json.read_elements("x", data, DType.FLOAT16, None, TensorLimits())
    with pytest.raises(Invalid, match=r"nested as \[2, 3000\]"):
        json.read_elements("x", data, DType.FLOAT32, (3000, 2), TensorLimits())


@pytest.mark.parametrize("field", ["epsilon", "activation", "name", "device", "unknown", "shape"])
def test_a_large_array_where_no_tensor_belongs_is_refused(http, field):
    large = [1] * 20_000
    body = {"input": [[1, 2]], "mean": [0, 0], "var": [1, 1], "epsilon": 1}
    body |= {"input": {"shape": large, "data": [1]}} if field == "shape" else {field: large}
    assert http.post("/v1/operators/batch_normalization/run", json=body).status_code == 422


def test_a_shape_padded_with_white_space_is_not_taken_for_a_large_array(http):
    body = '{"input": {"shape": [1,%s2], "data": [-3, 4]}, "activation": "relu"}' % (" " * 20_000)
    assert http.post("/v1/operators/activation/run", content=body).json()["outputs"]["output"]["data"] == [[0, 4]]
