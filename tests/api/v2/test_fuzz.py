"""Properties of the binary tensor parser. `--hypothesis-profile=fuzz` runs them at length."""

import json
import math
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from normserve.api.shared_memory import Regions
from normserve.api.v2 import inputs, outputs
from normserve.api.v2.messages import InferRequest
from normserve.codecs import json as codec
from normserve.engine.requests.schema import parse
from normserve.errors import Malformed, NormserveError
from normserve.runtime.memory import Memory, Reservation
from normserve.tensors import Descriptor, DType
from tests.api.v2.models import INTEGERS, NUMPY, as_binary, as_json
from tests.codecs.strategies import LIMITS, assert_same, body, mutated, seeded, tensors

bundles = st.dictionaries(st.text(max_size=4), tensors(), max_size=4)
misalignments = st.integers(0, 8)
numbers = st.sampled_from([0, 1, 2, 3, 4, 8, 24, -1, 2**31, 2**52, 2**63, 10**30, 2.0, 0.5, True, None, "4"])


def head_of(arrays):
    return json.dumps({"inputs": [as_binary(name, array) for name, array in arrays.items()]}).encode()


def tail_of(arrays):
    return b"".join(array.tobytes() for array in arrays.values())


def read(head, binary, reservation=None):
    request = parse(InferRequest, codec.parse(head, LIMITS))
    located = inputs.locate(request.inputs, binary, Regions(enabled=True), LIMITS)
    return {name: tensor.load(reservation or Reservation(Memory(2**20))) for name, tensor in located.items()}


def assert_faithful(head, tail):
    """The parser must raise one of our errors, or return the tensors that the JSON describes from the body's bytes."""
    with suppress(NormserveError):
        arrays = read(head, body(tail))
        stated = json.loads(head)["inputs"]
        assert [(name, array.dtype, list(array.shape)) for name, array in arrays.items()] == [
            (tensor["name"], (NUMPY | INTEGERS)[tensor["datatype"].upper()], tensor["shape"]) for tensor in stated
        ]
        assert tail_of({t["name"]: arrays[t["name"]] for t in stated if t.get("data") is None}) == tail


@pytest.mark.slow
@seeded
@given(bundles, misalignments)
def test_tensors_are_read_in_place_unless_they_are_unaligned(arrays, misalign):
    binary, reservation = body(tail_of(arrays), misalign), Reservation(Memory(2**20))
    found = read(head_of(arrays), binary, reservation)
    assert list(found) == list(arrays)
    position, copied = misalign, 0
    for name, array in arrays.items():
        assert_same(found[name], array)
        aligned = position % array.itemsize == 0
        assert np.shares_memory(found[name], binary) == (aligned and array.size > 0)
        position, copied = position + array.nbytes, copied + (0 if aligned else array.nbytes)
    assert reservation.nbytes == copied


@seeded
@given(bundles, st.data())
def test_json_and_binary_tensors_mix(arrays, data):
    textual = {name: np.ones_like(array) for name, array in arrays.items() if data.draw(st.booleans())}
    described = [as_json(name, textual[name]) if name in textual else as_binary(name, arrays[name]) for name in arrays]
    tail = tail_of({name: array for name, array in arrays.items() if name not in textual})
    found = read(json.dumps({"inputs": described}).encode(), body(tail))
    for name, array in (arrays | textual).items():
        assert_same(found[name], array)


@seeded
@given(bundles)
def test_what_is_written_reads_back(arrays):
    described, pieces = outputs.write(dict.fromkeys(arrays, "binary"), arrays)
    assert json.loads(json.dumps(described)) == json.loads(head_of(arrays))["inputs"]
    assert b"".join(pieces) == tail_of(arrays)


@seeded
@given(bundles, st.integers(-64, 64))
def test_a_body_of_another_length_is_refused(arrays, change):
    tail = tail_of(arrays)
    changed = tail[:change] if change < 0 else tail + bytes(change)
    with pytest.raises(Malformed):
        read(head_of(arrays), body(changed if changed != tail else tail + b"\0"))


@seeded
@given(bundles, st.data())
def test_damaged_json(arrays, data):
    assert_faithful(data.draw(mutated(st.just(head_of(arrays)))), tail_of(arrays))


@seeded
@given(
    st.lists(
        st.fixed_dictionaries(
            {
                "name": st.sampled_from("abc"),
                "datatype": st.sampled_from([*NUMPY, "fp16", "BYTES"]),
                "shape": st.lists(numbers, max_size=3),
                "parameters": st.fixed_dictionaries({"binary_data_size": numbers}),
            }
        ),
        max_size=2,
    ),
    st.sampled_from([0, 2, 4, 8, 24]),
)
def test_arbitrary_shapes_and_sizes(described, length):
    assert_faithful(json.dumps({"inputs": described}).encode(), bytes(range(length)))


@seeded
@given(st.lists(st.integers(-1, 3), max_size=3), st.sampled_from(DType), st.integers(0, 24), st.integers(0, 1))
def test_a_raw_body_takes_the_shape_that_numpy_gives_it(shape, dtype, count, spare):
    tail = bytes(range(count * dtype.itemsize + spare))
    try:
        expected = np.frombuffer(tail, dtype.numpy).reshape(shape)
    except ValueError:
        with pytest.raises(NormserveError):
            inputs.locate_raw({"x": Descriptor(tuple(shape), dtype)}, body(tail))
    else:
        located = inputs.locate_raw({"x": Descriptor(tuple(shape), dtype)}, body(tail))["x"]
        assert math.prod(located.tensor.shape) == count
        assert_same(located.load(Reservation(Memory(2**20))), expected)
