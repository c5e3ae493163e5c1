"""The generated cases are valid, reproducible and small, and options that allow no case are refused."""

import json
import zlib

import pytest

from normserve.check.cases import make_cases
from normserve.check.options import CaseOptions, operator_named
from normserve.check.records import RECORDS
from normserve.errors import Invalid
from normserve.operators import OPERATORS

REQUIRED = {
    "activation": {"activation": "gelu"},
    "fuse_batch_normalization": {"weights_format": "IOHW"},
    "image_normalization": {"rescale": 1},
}


def cases_of(operator, **options):
    options["set"] = REQUIRED.get(operator, {}) | options.get("set", {})
    return make_cases(operator_named(operator), CaseOptions.parse(options))


def checksum(**options):
    cases = cases_of("layer_normalization", max_elements=600, **options)
    return zlib.crc32(b"".join(array.tobytes() for case in cases for array in case.tensors().values()))


def test_every_operator_has_a_record():
    assert RECORDS.keys() == OPERATORS.keys()


def test_the_values_are_the_same_on_every_machine():
    assert checksum() == 2973575991
    assert checksum(seed=1) != checksum()


@pytest.mark.parametrize(
    ("operator", "options", "count", "expected"),
    [
        ("layer_normalization", {}, 93, 1222411437),
        ("rms_normalization", {"dtype": "uint8", "set": {"quantization": "varied"}}, 89, 1547926682),
        ("group_normalization", {"set": {"groups": 32}, "multiple_of": 64}, 56, 1043671761),
        ("fuse_batch_normalization", {}, 96, 3531738320),
        ("image_normalization", {"max_elements": 5000}, 44, 2468124993),
    ],
)
def test_the_cases_of_earlier_releases_are_unchanged_so_that_their_folders_can_be_graded(
    operator, options, count, expected
):
    cases = cases_of(operator, **options)[:count]
    described = [(case.name, case.data.shape, case.attributes) for case in cases]
    assert zlib.crc32(json.dumps(described).encode()) == expected


@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_every_case_is_a_valid_request_within_the_size_options(operator, layout):
    layout = "NCHW" if operator.startswith("fuse") else layout
    multiple = 1 if (operator, layout) == ("image_normalization", "NHWC") else 8
    cases = cases_of(operator, layout=layout, multiple_of=multiple, max_elements=1000, dtype="float16")
    assert len({case.name for case in cases}) == len(cases) > 15
    for case in cases:
        tensors = case.tensors()
        assert not list(case.operator.check(case.descriptors(tensors), tensors))
        assert (case.data.shape[-1] % multiple, case.data.size <= 1000) == (0, True)


@pytest.mark.parametrize("operator", OPERATORS)
def test_the_default_cases_come_to_under_50_mb(operator):
    assert 4 * sum(case.elements for case in cases_of(operator)) < 45e6


def test_the_shapes_reach_65536_rows_and_a_width_of_100000():
    shapes = [case.data.shape for case in cases_of("rms_normalization")]
    assert tuple(map(max, *shapes)) == (65536, 100_000)
    assert (512, 4096) in shapes


@pytest.mark.parametrize(
    ("operator", "options", "message"),
    [
        ("layernorm", {}, "did you mean 'layer_normalization'"),
        ("l2_normalization", {"dtype": "float8"}, "dtype: "),
        ("l2_normalization", {"set": {"epsilom": 1}}, "did you mean 'epsilon'"),
        ("l2_normalization", {"set": {"epsilon": -1}}, "epsilon is -1"),
        ("l2_normalization", {"with": "residual"}, "no optional tensor of l2_normalization"),
        ("l2_normalization", {"case": "odd-4"}, "no case 'odd-4'"),
        ("l2_normalization", {"multiple_of": 64, "max_elements": 8}, "no case fits"),
        ("l2_normalization", {"set": {"quantization": {"scale": 1}}}, "is for uint8 and int8"),
        ("l2_normalization", {"dtype": "int8", "set": {"quantization": 0.5}}, "quantization must be"),
        ("l2_normalization", {"set": {"output_dtype": "int8"}}, "output_quantization is required"),
        ("rms_normalization", {"dtype": "uint8", "with": "residual"}, "a residual is added to floats only"),
        ("local_response_normalization", {"dtype": "uint8"}, "takes floats only"),
        ("local_response_normalization", {"set": {"size": 4}}, "even_window"),
        ("group_normalization", {"set": {"groups": 0}}, "groups is 0"),
        ("group_normalization", {"set": {"groups": 10**9}}, "no case fits"),
    ],
)
def test_options_that_suit_no_case_are_refused(operator, options, message):
    with pytest.raises(Invalid, match=message):
        cases_of(operator, **options)
