import io
import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from normserve.codecs import npy
from normserve.errors import Invalid, Malformed, NormserveError, NotAcceptable, TooLarge
from normserve.tensors import DType
from tests.codecs.strategies import LIMITS, assert_same, body, mutated, seeded, tensors

arrays = tensors([DType.FLOAT32, DType.FLOAT16, DType.FLOAT64])
SAMPLE = np.arange(6, dtype=np.float32).reshape(2, 3)


def saved(array, version=None):
    file = io.BytesIO()
    np.lib.format.write_array(file, array, version)
    return file.getvalue()


def with_header(text, data=b""):
    return b"\x93NUMPY\1\0" + len(text).to_bytes(2, "little") + text.encode() + data


def claiming(shape):
    return with_header(f"{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}}}")


@seeded
@given(arrays, st.sampled_from("CF"), st.sampled_from("<>"), st.sampled_from([1, 2, 3]), st.integers(0, 7))
def test_reads_what_numpy_writes(array, order, byte_order, version, misalign):
    file = saved(array.astype(array.dtype.newbyteorder(byte_order), order=order), (version, 0))
    buffer = body(file, misalign)
    assert_same(npy.read(buffer, LIMITS), array)
    assert buffer.tobytes() == file


@seeded
@given(arrays)
def test_numpy_reads_what_we_write(array):
    for source in (array, array.T):
        header, data = npy.write(source)
        assert len(header) % 64 == 0
        assert_same(np.load(io.BytesIO(header + data.tobytes())), source)


@seeded
@given(mutated(arrays.map(saved)))
def test_a_damaged_file_gives_numpys_answer_or_our_error(file):
    try:
        array = npy.read(body(file), LIMITS)
    except NormserveError:
        return
    stream = io.BytesIO(file)
    with warnings.catch_warnings(action="ignore"):
        expected = np.load(stream)
    assert stream.read() == b""
    assert_same(array, expected.astype(expected.dtype.newbyteorder("=")))


def test_neither_direction_copies():
    buffer = body(saved(SAMPLE))
    array = npy.read(buffer, LIMITS)
    assert array.flags.writeable
    assert np.shares_memory(array, buffer)
    assert np.shares_memory(npy.write(array)[1], buffer)


def test_every_truncation_is_refused():
    file = saved(SAMPLE)
    for length in range(len(file)):
        with pytest.raises(Malformed):
            npy.read(body(file)[:length], LIMITS)


REFUSED = {
    "short": (saved(SAMPLE)[:-4], Malformed, r"20 bytes of data.*float32 \[2, 3\] needs 24"),
    "long": (saved(SAMPLE) + b"\n", Malformed, "25 bytes of data"),
    "terabytes claimed": (claiming((2**20, 2**20)), Malformed, "has 0 bytes of data"),
    "empty but vast": (claiming((2**62, 0)), TooLarge, "limit"),
    "rank": (saved(np.zeros((1,) * 7)), Invalid, "rank 7"),
    "open extent": (claiming((-1, 0)), Malformed, "header"),
    "boolean extent": (claiming((False,)), Malformed, "header"),
    "expression": (claiming("(len(''),)"), Malformed, "header"),
    "deep header": (with_header("(" * 4000 + ")" * 4000), Malformed, "header"),
    "long header": (with_header(" " * 20_000), Malformed, "20,000 bytes"),
    "version": (b"\x93NUMPY\4\0" + saved(SAMPLE)[8:], Malformed, "version"),
    "integers": (saved(np.arange(3)), Invalid, "'<i8'.*astype"),
    "pickle": (saved(np.array([{}])), Invalid, r"'\|O'"),
    "records": (saved(np.zeros(2, [("a", "f4")])), Invalid, "structured"),
    "bfloat16": (saved(SAMPLE.astype(DType.BFLOAT16.numpy)), Invalid, "use safetensors"),
    "json": (b'{"input": [1]}', Malformed, "Content-Type: application/json"),
    "npz": (b"PK\3\4" + bytes(30), Malformed, "npz"),
    "curl without @": (b"input.npy", Malformed, "@FILE"),
}


@pytest.mark.parametrize(("file", "kind", "message"), REFUSED.values(), ids=REFUSED)
def test_a_malformed_body_is_refused_with_the_reason(file, kind, message):
    with pytest.raises(kind, match=message) as caught:
        npy.read(body(file), LIMITS, "weights")
    assert caught.value.problems[0].field == "weights"


def test_cannot_write_bfloat16():
    with pytest.raises(NotAcceptable, match="safetensors"):
        npy.write(SAMPLE.astype(DType.BFLOAT16.numpy))


@pytest.mark.parametrize(
    ("array", "misalign", "copied"),
    [(SAMPLE, 0, []), (SAMPLE, 1, [24]), (np.asfortranarray(SAMPLE), 0, [24]), (SAMPLE.astype(">f4"), 0, [24])],
)
def test_a_copy_is_reserved_and_a_view_is_not(array, misalign, copied):
    reserved, buffer = [], body(saved(array), misalign)
    found = npy.read(buffer, LIMITS, reserve=reserved.append)
    assert reserved == copied
    assert np.shares_memory(found, buffer) == (not copied)


def test_a_long_header_is_accepted_only_if_the_excess_is_padding():
    fields = "'descr': '<f4', 'fortran_order': False, 'shape': (0,)}"
    assert npy.read(body(with_header("{" + fields + " " * 9000 + "\n")), LIMITS).shape == (0,)
    with pytest.raises(Malformed, match="short dict"):
        npy.read(body(with_header(f"{{'shape': {(0,) * 3000}, {fields}")), LIMITS)
