from unittest import mock

import httpx
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import assume, given
from hypothesis import strategies as st

from normserve.codecs import multipart
from normserve.codecs.limits import MAX_TENSORS
from normserve.errors import Invalid, Malformed, NormserveError, TooLarge
from tests.codecs.strategies import LIMITS, assert_same, body, mutated, seeded

TYPE = "multipart/form-data; boundary=edge"
near_boundaries = st.sampled_from([b"\r", b"\n", b"\r\n", b"-", b"--", b"\r\n--edg", b"\r\n--edge-x", b"--edgeX", b"e"])
contents = st.lists(near_boundaries | st.binary(max_size=5), max_size=6).map(b"".join)
forms = st.dictionaries(st.text("abé[]. ;=", min_size=1, max_size=5), contents, min_size=1, max_size=4)
chunk_sizes = st.sampled_from([1, 2, 3, 7, 50, 2**18])


def encoded(files):
    return httpx.Request("POST", "http://localhost", files=files, headers={"Content-Type": TYPE}).read()


def read(data, content_type=TYPE, chunk=2**18):
    with mock.patch.object(multipart, "_CHUNK", chunk):
        return {name: part.tobytes() for name, part in multipart.read(body(data), content_type).items()}


@seeded
@given(forms, chunk_sizes)
def test_reads_what_httpx_writes_wherever_the_chunks_are_cut(form, chunk):
    ends = (b"--edge\r\n", b"--edge--", b"--edge ", b"--edge\t")
    assume(not any(end in content + b"\r\n" for content in form.values() for end in ends))
    assert read(encoded(form), chunk=chunk) == form


@seeded
@given(mutated(forms.map(encoded)), chunk_sizes)
def test_a_damaged_form_gives_whole_parts_or_our_error(data, chunk):
    try:
        parts = read(data, chunk=chunk)
    except NormserveError:
        return
    for content in parts.values():
        assert not content or b"\r\n\r\n" + content + b"\r\n--edge" in data


def test_parts_are_views():
    weights = np.random.default_rng(0).bytes(5_000_000)
    buffer = body(encoded({"weights": weights, "request": b"{}"}))
    parts = multipart.read(buffer, TYPE)
    assert parts["weights"].tobytes() == weights
    assert all(np.shares_memory(part, buffer) for part in parts.values())


def test_letter_case_quotes_and_a_preamble_make_no_difference():
    data = b"hello\r\n--edge\r\ncontent-disposition: Form-Data; NAME=request\r\n\r\n{}\r\n--edge--"
    assert read(data, 'Multipart/Form-Data; charset=utf-8; Boundary="edge"') == {"request": b"{}"}


def test_every_truncation_is_refused():
    data = encoded({"request": b"{}", "mean": b"1234"}).removesuffix(b"\r\n")
    for length in range(len(data)):
        with pytest.raises(Malformed):
            read(data[:length])


PADDED = b"--edge\r\nContent-Disposition: form-data; name=%d\r\nX: " + b"x" * 4000 + b"\r\n\r\n\r\n"
REFUSED = {
    "no boundary": (encoded({"a": b""}), "multipart/form-data", Malformed, "needs a boundary"),
    "another boundary": (encoded({"a": b""}), TYPE + "s", Malformed, "boundary"),
    "doubled": (encoded([("mean", b"1"), ("mean", b"2")]), TYPE, Invalid, "two parts named 'mean'"),
    "no name": (b"--edge\r\nA: b\r\n\r\n1\r\n--edge--", TYPE, Malformed, "Part 1 .* no name"),
    "too many": (encoded({str(n): b"" for n in range(MAX_TENSORS + 1)}), TYPE, TooLarge, "8,192"),
    "headers": (b"".join(PADDED % n for n in range(1000)) + b"--edge--", TYPE, TooLarge, "headers"),
    "json": (b'{"input": [1]}', TYPE, Malformed, "Content-Type: application/json"),
    "large npy": (b"\x93NUMPY" + bytes(2**22), TYPE, Malformed, "Content-Type: application/x-npy"),
}


@pytest.mark.parametrize(("data", "content_type", "kind", "message"), REFUSED.values(), ids=REFUSED)
def test_a_malformed_body_is_refused_with_the_reason(data, content_type, kind, message):
    with pytest.raises(kind, match=message):
        read(data, content_type)


def test_a_file_may_be_safetensors_of_one_tensor():
    def read(file):
        return multipart.read_file(body(file), LIMITS, "mean", lambda _: None)

    x = np.arange(6, dtype=np.float16).reshape(2, 3)
    assert_same(read(file := safetensors.numpy.save({"any name": x})), x)
    for wrong, kind, words in [
        (safetensors.numpy.save({"a": x, "b": x}), Invalid, "2 tensors"),
        (safetensors.numpy.save({"a": x.astype(np.int16)}), Invalid, "I16"),
        (file[:-1], Malformed, "11 bytes"),
    ]:
        with pytest.raises(kind, match=words) as caught:
            read(wrong)
        assert caught.value.problems[0].field == "mean"
