import json

import numpy as np
import pytest
import safetensors as library
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from normserve.codecs import npy
from normserve.codecs import safetensors as codec
from normserve.codecs.limits import MAX_TENSORS, TensorLimits
from normserve.errors import Invalid, Malformed, NormserveError, TooLarge
from normserve.tensors import DType
from tests.codecs.strategies import LIMITS, assert_same, body, mutated, seeded, tensors

names = st.text(max_size=5)
bundles = st.dictionaries(names, tensors(), max_size=4)
metadata = st.dictionaries(names, names, max_size=3)
SAMPLE = {"b": np.ones(3, np.float16), "a": np.arange(6, dtype=np.float32).reshape(2, 3)}


def written(*arguments):
    return b"".join(codec.write(*arguments))


def loaded(file):
    """The library's reading; its NumPy loader has no bfloat16."""
    return {
        name: np.frombuffer(entry["data"], DType(entry["dtype"]).numpy).reshape(entry["shape"])
        for name, entry in library.deserialize(file)
    }


def with_header(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(shape=(1,), offsets=(0, 4), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def assert_all_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_same(actual[name], expected[name])


@seeded
@given(bundles, metadata, st.integers(0, 7))
def test_reads_what_the_library_writes(bundle, notes, misalign):
    found, found_notes = codec.read(body(safetensors.numpy.save(bundle, notes or None), misalign), LIMITS)
    assert_all_same(found, bundle)
    assert found_notes == notes


@seeded
@given(bundles, metadata)
def test_the_library_reads_what_we_write(bundle, notes):
    transposed = {name: array.T for name, array in bundle.items()}
    file = written(transposed, notes)
    assert_all_same({name: array.copy() for name, array in loaded(file).items()}, transposed)
    assert codec.read(body(file), LIMITS)[1] == notes
    assert file == written(dict(reversed(transposed.items())), dict(reversed(notes.items())))


@seeded
@given(mutated(st.builds(written, bundles, metadata)))
def test_a_damaged_file_gives_the_librarys_answer_or_our_error(file):
    try:
        found, _ = codec.read(body(file), LIMITS)
    except NormserveError:
        return
    assert_all_same(found, loaded(file))


@seeded
@given(bundles)
def test_neither_direction_copies(bundle):
    buffer = body(written(bundle))
    found, _ = codec.read(buffer, LIMITS)
    for array in [*found.values(), *codec.write(found)[1:]]:
        assert array.size == 0 or np.shares_memory(array, buffer)


def test_every_truncation_is_refused():
    file = written(SAMPLE)
    for length in range(len(file)):
        with pytest.raises(Malformed):
            codec.read(body(file)[:length], LIMITS)


REFUSED = {
    "long": (written(SAMPLE) + b"\n", Malformed, "31 bytes of data, but its header says 30"),
    "gap": (with_header({"x": entry(offsets=(4, 8))}, bytes(8)), Malformed, "'x' starts at byte 4, not 0"),
    "overlap": (with_header({"x": entry(), "y": entry()}, bytes(4)), Malformed, "'y' starts at byte 0, not 4"),
    "size": (with_header({"x": entry([2])}, bytes(4)), Malformed, r"4 bytes, but float32 \[2\] needs 8"),
    "reversed": (with_header({"x": entry(offsets=(4, 0))}, bytes(4)), Malformed, "-4 bytes"),
    "open extents": (with_header({"x": entry([-1, -1])}, bytes(4)), Malformed, "whole numbers"),
    "boolean extent": (with_header({"x": entry([True])}, bytes(4)), Malformed, "whole numbers"),
    "no entry": (with_header({"x": 1}), Malformed, "'x' needs a dtype"),
    "integers": (with_header({"x": entry(dtype="I32")}, bytes(4)), Invalid, "'x' has the dtype 'I32'"),
    "rank": (with_header({"x": entry([1] * 7)}, bytes(4)), Invalid, "x has rank 7"),
    "empty but vast": (with_header({"x": entry([2**62, 0], (0, 0))}), TooLarge, "limit"),
    "too many": (with_header({str(n): entry([0], (0, 0)) for n in range(MAX_TENSORS + 1)}), TooLarge, "8,193 tensors"),
    "metadata": (with_header({"__metadata__": {"a": 1}}), Malformed, "strings"),
    "list": (with_header([]), Malformed, "object"),
    "not JSON": (with_header(b"{]"), Malformed, "not valid JSON"),
    "json": (b'{"input": [1]}', Malformed, "Content-Type: application/json"),
    "npy": (b"".join(npy.write(SAMPLE["a"])), Malformed, "Content-Type: application/x-npy"),
}


@pytest.mark.parametrize(("file", "kind", "message"), REFUSED.values(), ids=REFUSED)
def test_a_malformed_body_is_refused_with_the_reason(file, kind, message):
    with pytest.raises(kind, match=message):
        codec.read(body(file), LIMITS)


@pytest.mark.parametrize("limit", ["max_json_bytes", "max_json_values", "max_json_lists"])
def test_the_header_is_held_to_the_limits_on_json(limit):
    with pytest.raises(TooLarge):
        codec.read(body(written(SAMPLE)), TensorLimits(**{limit: 4}))


def test_an_unaligned_tensor_is_reserved_for():
    aligned, unaligned = [], []
    codec.read(body(written(SAMPLE)), LIMITS, aligned.append)
    codec.read(body(written(SAMPLE), 2), LIMITS, unaligned.append)
    assert sum(unaligned) - sum(aligned) == SAMPLE["a"].nbytes
