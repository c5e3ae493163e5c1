"""Tests of the tolerance on which every other numerical test relies."""

from math import inf, nan

import numpy as np
import pytest

from normserve.operators.accuracy import grade
from tests.cases.case import BF16, F16, F32, F64


@pytest.mark.parametrize(
    ("dtype", "result", "reference", "options", "passed"),
    [
        (F32, 0.9e-5, 0, {}, True),
        (F32, 1.1e-5, 0, {}, False),
        (F32, 1000.009, 1000, {}, True),
        (F32, 1000.011, 1000, {}, False),
        (F32, 0.009, 0, {"shift": -1000}, True),
        (F32, 0.011, 0, {"shift": -1000}, False),
        (F32, 0.009, 0, {"shift": -1000, "tolerance": 1e-3}, False),
        (F32, 2.1, 2, {"tolerance": 0.06}, True),
        (F32, 2.1, 2, {"tolerance": 0.04}, False),
        (F16, 1 + 2**-10, 1, {}, True),
        (F16, 1 + 2**-9, 1, {}, False),
        (F16, 2**-6 + 2**-15, 2**-6, {}, False),
        (BF16, 256 + 2, 256, {}, True),
        (BF16, 256 + 4, 256, {}, False),
        (F32, nan, nan, {}, True),
        (F32, 0, nan, {}, False),
        (F32, nan, 0, {"tolerance": 1e30}, False),
        (F32, nan, 0, {"shift": inf}, False),
        (F32, inf, inf, {}, True),
        (F32, -inf, inf, {}, False),
        (F32, 3e38, inf, {}, False),
        (F32, inf, 1e30, {}, False),
        (F32, inf, 1e39, {}, True),
        (F16, inf, 1e5, {}, True),
        (F16, -inf, 1e5, {}, False),
        (F16, inf, 65000, {}, False),
        (F16, 65504, 1e5, {}, False),
        (F64, inf, 1e308, {}, False),
    ],
)
def test_verdict(dtype, result, reference, options, passed):
    assert grade(dtype.round(np.array([result], float)), np.array([reference], float), **options).passed is passed


def test_error_is_absolute_below_one_and_relative_above():
    found = grade(np.array([0.75, 12, 5], np.float32), np.array([0.5, 8, 5]))
    assert (found.errors.tolist(), found.wrong.tolist(), found.max_error) == ([0.25, 0.5, 0], [True, True, False], 0.5)


def test_nothing_is_wrong_with_an_empty_result():
    found = grade(np.zeros((0, 3), np.float16), np.zeros((0, 3)))
    assert (found.passed, found.max_error) == (True, 0)
