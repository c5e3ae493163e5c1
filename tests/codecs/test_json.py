import codecs
import gzip
import json
import math
from decimal import Decimal

import numpy as np
import orjson
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from normserve.codecs import npy
from normserve.codecs.json import check_reply, parse, read_elements, write_elements
from normserve.codecs.limits import TensorLimits
from normserve.errors import Invalid, Malformed, NormserveError, TooLarge
from normserve.tensors import DType
from tests.codecs.strategies import LIMITS, assert_same, mutated, seeded, tensors

F16, BF16, F32, F64 = DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32, DType.FLOAT64


def written(array, flat=False):
    return orjson.dumps(write_elements(array, flat=flat))


def read(data, dtype=F32, shape=None, **options):
    return read_elements("input.data", data, dtype, shape, LIMITS, **options)


def one_nan(array):
    """JSON has one NaN, so payloads are not kept."""
    if array.dtype.kind in "iu":
        return array
    with np.errstate(invalid="ignore"):
        return np.where(np.isnan(array), np.array(np.nan, array.dtype), array)


def finite_float(text):
    assert math.isfinite(float(text))
    return float(text)


def test_parses_a_byte_order_mark_crlf_and_bare_words():
    value = parse(codecs.BOM_UTF8 + b'{"NaN e999":\r\n [NaN, Infinity, -Infinity, "Infinity", 1]}\r\n', LIMITS)
    assert repr(value) == "{'NaN e999': [nan, inf, -inf, 'Infinity', 1]}"


@pytest.mark.parametrize("neighbour", ["0", "NaN", "-Infinity", '"é"'])
@pytest.mark.parametrize("literal", ["1e999", "-1.8E+308", "1" + "0" * 400, "1" * 250 + "e70"], ids=lambda x: x[:9])
def test_a_literal_past_float64_never_becomes_infinity(literal, neighbour):
    with pytest.raises(Invalid) as caught:
        parse(f'{{"a": 1, "input": {{"data": [[{neighbour}], [2, {literal}]]}}, "z": 1}}'.encode(), LIMITS)
    assert [(p.code, p.field) for p in caught.value.problems] == [("number_out_of_range", "input.data[1][1]")]


NOT_JSON = {
    "empty": (b" \n", "empty"),
    "comma": (b'{\n"a": [1,]}', "line 2, column 8"),
    "comma after NaN": (b'{\n"a": [NaN,]}', "line 2, column 10"),
    "cut after NaN": (b"[NaN, 1", "not valid JSON"),
    "more after NaN": (b"[NaN]1", "not valid JSON"),
    "not UTF-8 after NaN": (b'[NaN, "\xff", 1e999]', "not valid JSON"),
    "signed NaN": (b"[-NaN]", "not valid JSON"),
    "deep": (b"[" * 5000 + b"]" * 5000, "not valid JSON"),
    "npy": (b"".join(npy.write(np.ones(3))), "Content-Type: application/x-npy"),
    "safetensors": (safetensors.numpy.save({"x": np.ones(3)}), "Content-Type: application/x-safetensors"),
    "gzip": (gzip.compress(b"{}"), "Content-Encoding: gzip"),
    "form": (b"--edge\r\nContent-Disposition: form-data", "Content-Type: multipart/form-data"),
    "curl without @": (b"request.json", "@FILE"),
    **{name: ('{"a": 1}'.encode(name), "UTF-16") for name in ("utf-16", "utf-16-le", "utf-16-be")},
}


@pytest.mark.parametrize(("body", "message"), NOT_JSON.values(), ids=NOT_JSON)
def test_says_why_a_body_is_not_json(body, message):
    with pytest.raises(Malformed, match=message):
        parse(body, LIMITS)


@pytest.mark.parametrize(("unit", "count"), [("bytes", 19), ("values", 4), ("lists", 3)])
def test_limits_are_exact_and_checked_before_parsing(unit, count):
    body = b'[[1,2,3],{"a":1e1}]'
    assert parse(body, TensorLimits(**{f"max_json_{unit}": count})) == [[1, 2, 3], {"a": 10}]
    with pytest.raises(TooLarge, match=f"{count} {unit}, and the limit is {count - 1}"):
        parse(body.replace(b"]", b"?"), TensorLimits(**{f"max_json_{unit}": count - 1}))


@seeded
@given(mutated(tensors().map(lambda array: written(array).replace(b'"', b""))), st.sampled_from([F16, F32, F64]))
def test_damaged_text_gives_pythons_answer_or_our_error(text, dtype):
    try:
        array = read(parse(text, LIMITS), dtype)
    except NormserveError:
        return
    assert b"true" not in text
    assert b"null" not in text
    expected = np.array(json.loads(text, parse_float=finite_float), np.float64)
    assert_same(array, expected.astype(dtype.numpy))
    assert np.array_equal(np.isinf(array), np.isinf(expected))


@seeded
@given(tensors(), st.booleans())
def test_written_elements_are_strict_json_that_reads_back(array, flat):
    array = array.T
    data = json.loads(written(array, flat), parse_constant=pytest.fail)
    assert_same(read(data, DType.of(array), array.shape), one_nan(array))
    assert np.shape(data) == np.shape((array.ravel() if flat else array).tolist())


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_every_half_value_reads_back(dtype):
    array = np.arange(2**16, dtype=np.uint16).view(dtype.numpy)
    assert_same(read(json.loads(written(array)), dtype), one_nan(array))


def test_float16_takes_as_few_digits_as_in_numpy():
    array = np.arange(0x7C00, dtype=np.uint16).view(np.float16)
    ours = json.loads(written(array), parse_float=lambda text: len(Decimal(text).normalize().as_tuple().digits))
    for value, digits in zip(array, ours, strict=True):
        assert digits <= len(Decimal(np.format_float_scientific(value)).normalize().as_tuple().digits)


@pytest.mark.parametrize("dtype", [F32, F16, BF16, F64])
def test_writes_short_numbers_and_quoted_words(dtype):
    array = dtype.round(np.array([[0.1, -0.0, np.nan], [np.inf, 3, -np.inf]]))
    assert written(array) == b'[[0.1,-0.0,"NaN"],["Infinity",3.0,"-Infinity"]]'


def test_the_float32_that_double_rounding_would_move_reads_back():
    array = np.array([0x15AE43FD, 0x95AE43FD, 0x15AE43FE], np.uint32).view(np.float32)
    assert_same(read(json.loads(written(array))), array)


@pytest.mark.parametrize(("dtype", "ulp"), [(F16, 2**-10), (BF16, 2**-7)])
def test_a_number_is_rounded_once_to_its_dtype(dtype, ulp):
    tie = 1 + ulp / 2
    assert read([tie - 1e-12, tie, tie + 1e-12], dtype).tolist() == [1, 1, 1 + ulp]


@pytest.mark.parametrize(
    ("data", "shape", "expected"),
    [
        ([[0, 1], [2, 3]], None, (2, 2)),
        ([[0, 1], [2, 3]], (2, 2), (2, 2)),
        ([0, 1, 2, 3], (1, 2, 2), (1, 2, 2)),
        (0, None, ()),
        ([0], (), ()),
        ([], None, (0,)),
        ([], (2, 0, 3), (2, 0, 3)),
        ([[], []], (2, 0, 3), (2, 0, 3)),
    ],
)
def test_reads_nested_and_flat_data(data, shape, expected):
    assert_same(read(data, F32, shape), np.arange(math.prod(expected), dtype=np.float32).reshape(expected))


@pytest.mark.parametrize(
    ("data", "dtype", "shape", "code", "message"),
    [
        ([[2, 3], [4, None]], F32, None, "not_a_number", r"input.data\[1\]\[1\] .* null"),
        ([2.5, True, None], F32, None, "not_a_number", r"\[1\] .* boolean"),
        ([2.5, False], F32, None, "not_a_number", r"\[1\] .* boolean"),
        (["NaN", "12345"], F32, None, "not_a_number", r"\[1\] .* string"),
        (["nan"], F32, None, "not_a_number", '"NaN"'),
        ([{"12345": 1}], F32, None, "not_a_number", "object"),
        ("12345", F32, None, "not_a_number", "input.data must be"),
        ([[1, 2], [3]], F32, None, "ragged_data", r"\[1\] has 1 elements, but input.data\[0\] is a list of 2"),
        ([[1, 2], [3], [4, 5, 6]], F32, (3, 2), "ragged_data", r"\[1\] has 1"),
        ([[1, 2], "ab"], F32, None, "ragged_data", r"\[1\] is not a list"),
        ([1, [2]], F32, None, "ragged_data", r"\[1\] is a list"),
        ([[], [1]], F32, None, "ragged_data", r"\[1\] has 1"),
        ([1, 2, 3], F32, (2, 2), "data_shape_mismatch", r"3 elements.*\[2, 2\] needs 4"),
        ([[1, 2, 3], [4, 5, 6]], F32, (3, 2), "data_shape_mismatch", r"nested as \[2, 3\]"),
        ([1, 2], F32, (-1, 2), "open_extent_with_data", "open"),
        ([[[[[[[1]]]]]]], F32, None, "rank_too_high", "rank 7"),
        ([1], F32, (1,) * 7, "rank_too_high", "rank 7"),
        ([65519, 65520], F16, None, "number_out_of_range", r"\[1\] is too large for float16.*65504"),
        (["Infinity", -3.4e38], BF16, None, "number_out_of_range", r"\[1\] is too large for bfloat16"),
        ([3.4028235e38, 12345e35], F32, None, "number_out_of_range", r"\[1\] is too large for float32"),
        ([1, 10**400], F64, None, "number_out_of_range", r"\[1\] is too large for float64"),
    ],
)
def test_bad_elements_are_refused_with_their_path(data, dtype, shape, code, message):
    with pytest.raises(Invalid, match=message) as caught:
        read(data, dtype, shape)
    assert [(problem.code, problem.field) for problem in caught.value.problems] == [(code, "input.data")]
    assert "2345" not in caught.value.detail


def test_null_is_nan_on_request():
    assert_same(read([None, 1], null_is_nan=True), np.array([np.nan, 1], np.float32))


def test_an_empty_shape_is_bounded_too():
    with pytest.raises(TooLarge):
        read([], F32, (2**62, 0))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(2000, 2001)], "4,002,000 values"),
        ([(3_000_000,)] * 2, "6,000,000 values"),
        ([(10**9, 0)], "1,000,000,001 lists"),
    ],
)
def test_a_reply_past_the_limits_is_refused_before_it_is_made(shapes, message):
    with pytest.raises(TooLarge, match=f"{message}.*Accept: application/x-npy"):
        check_reply(shapes, LIMITS)


def test_a_flat_reply_has_one_list():
    check_reply([(4_000_000, 1)], LIMITS, flat=True)
    with pytest.raises(TooLarge, match="lists"):
        check_reply([(4_000_000, 1)], LIMITS)
