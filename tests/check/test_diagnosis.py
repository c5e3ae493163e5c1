"""A report gives a hint only if the evidence rules out the others, and its summary describes no chance pattern."""

import numpy as np
import pytest

from normserve.check import check
from tests.cases.case import BATCH, LAYER
from tests.check.mutants import rms as mutants
from tests.check.mutants.layer import layer_over_columns
from tests.check.plain import RMS, codes, rms

pytestmark = pytest.mark.usefixtures("same_process")


def root_with_a_floor(input, gamma):
    x = input.astype(np.float32)
    root = np.sqrt(np.square(x).mean(-1, keepdims=True))
    return (x / np.maximum(root, 1e-20) * gamma).astype(input.dtype)


@pytest.mark.parametrize(
    ("kernel", "hint"),
    [(root_with_a_floor, "other_epsilon"), (mutants.rms_epsilon_outside_root, "epsilon_outside_root")],
)
def test_a_missing_epsilon_is_distinguished_from_a_small_one_outside_the_root(kernel, hint):
    assert codes(check(RMS, kernel, dtype="bfloat16", epsilon=1e-6, max_elements=8192)) == [hint]


@pytest.mark.slow
def test_a_formula_that_divides_by_zero_does_not_explain_short_rows(monkeypatch):
    monkeypatch.setattr(mutants, "_partial_sums", np.zeros(32, np.float32))
    report = check(RMS, mutants.rms_stale_partial_sums, epsilon=1e-6)
    assert (report.verdict, report.hints) == ("wrong", [])
    assert set(codes(check(LAYER, layer_over_columns, epsilon=1e-12))) <= {"other_axis"}


def batch_norm_in_its_own_dtype(input, mean, var, epsilon):
    scale = 1 / np.sqrt(var + input.dtype.type(epsilon))
    return input * scale[:, None, None] - (mean * scale)[:, None, None]


def test_arithmetic_in_a_half_type_is_named_in_the_summary():
    report = check(BATCH, batch_norm_in_its_own_dtype, dtype="float16", max_elements=512)
    assert (report.verdict, report.hints) == ("wrong", [])
    assert "arithmetic in float16 rather than float32" in report.summary


@pytest.mark.parametrize(("factor", "words"), [(1.0003, "about 0.02"), (1.3, None)])
def test_the_summary_suggests_an_approximation_only_for_small_errors(factor, words):
    report = check(RMS, lambda input, gamma, epsilon: rms(input, gamma, epsilon) * factor, max_elements=64)
    assert words in report.summary if words else report.summary == "The kernel fails in every case."


def test_the_summary_infers_no_pattern_from_one_passing_case():
    def kernel(input, gamma, epsilon):
        return rms(input, gamma, epsilon) * (1 if input.shape[1] == 64 and len(input) == 1 else -1)

    assert check(RMS, kernel, max_elements=64).summary == "The kernel fails in nearly every case."


@pytest.mark.parametrize(
    ("wrong", "sentence"),
    [
        (np.s_[:, -1:], "The wrong elements all lie in the last position along the last axis of output."),
        (np.s_[:, :2], "The wrong elements all lie in the first 2 positions along the last axis of output."),
    ],
)
def test_the_summary_says_where_the_errors_lie(wrong, sentence):
    def kernel(input, gamma, epsilon):
        output = rms(input, gamma, epsilon)
        output[wrong] += 100
        return output

    assert check(RMS, kernel, max_elements=64).summary == f"The kernel fails in every case. {sentence}"


@pytest.mark.slow
def test_a_pytorch_kernel_that_is_given_arrays_gets_advice_to_use_arrays_torch():
    pytest.importorskip("torch")

    def kernel(input, epsilon):
        return input * (input.pow(2).mean(-1, keepdim=True) + epsilon).rsqrt()

    assert "add --arrays torch" in str(check(RMS, kernel, case="odd-3"))
    assert check(RMS, kernel, case="odd-3", arrays="torch").verdict == "right"
