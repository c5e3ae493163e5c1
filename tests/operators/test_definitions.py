"""Properties and known results of the float64 references, which need no other library."""

from math import inf, nan

import numpy as np
import pytest

from normserve.operators import OPERATORS
from normserve.operators.activation_functions import Name
from tests.cases import CASES
from tests.cases.case import ACTIVATIONS, BATCH, GROUP, L2, LAYER, LRN, NCHW, RMS


def define(operator, data, vectors=(), **attributes):
    values = {slot: np.array(value, float) for slot, value in {"input": data, **dict(vectors)}.items()}
    return OPERATORS[operator](**attributes).reference(values, NCHW)["output"]


@pytest.mark.parametrize("case", [case for case in CASES if case.published or not case.size], ids=lambda case: case.id)
def test_published_answers_and_empty_batches(case):
    values = case.values()
    outputs = case.model.reference(case.real(values), case.layout)
    tensors = case.model.infer_outputs(case.descriptors(values))
    assert {name: output.shape for name, output in outputs.items()} == {name: tensors[name].shape for name in tensors}
    case.check(values, {name: tensors[name].from_real(output) for name, output in outputs.items()})


def test_the_cases_are_valid_distinct_and_reach_every_operator_and_function():
    assert len({case.id for case in CASES}) == len(CASES)
    assert {case.operator for case in CASES} == set(OPERATORS)
    assert {case.model.activation.function for case in CASES if case.operator == "activation"} == set(Name)
    for case in CASES:
        if case.size < 10_000:
            values = case.values()
            assert list(case.model.check(case.descriptors(values), values)) == [], case.id


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_every_activation_keeps_nan(activation):
    assert np.isnan(define("activation", [nan, 1], activation=activation)).tolist() == [True, False]


def test_soft_relu_does_not_overflow():
    assert define("activation", [-inf, -1e4, 1e4, inf], activation="soft_relu").tolist() == [0, 0, 1e4, inf]


@pytest.mark.skipif(np.finfo(np.longdouble).maxexp == 1024, reason="long double is float64 here")
@pytest.mark.parametrize("size", [1e200, 1e-200])
def test_a_window_whose_squares_overflow_or_underflow_float64_is_still_defined(size):
    output = define(LRN, [[size, -size]], size=3, alpha=3, beta=0.5, kappa=0)
    np.testing.assert_allclose(output, [[0.5**0.5, -(0.5**0.5)]])


def test_batch_normalization_subtracts_the_mean_first():
    vectors = {"mean": [2.0**52], "var": [9], "gamma": [1]}
    assert define(BATCH, [[2.0**52 + 1]], vectors, epsilon=0).item() == 1 / 3


@pytest.mark.parametrize(
    ("operator", "attributes", "spoiled"),
    [
        (LRN, {"size": 3, "alpha": 1, "beta": 1}, [1, 2, 3]),
        (LRN, {"size": 2, "even_window": "high", "alpha": 1, "beta": 1}, [1, 2]),
        (LRN, {"size": 2, "even_window": "low", "alpha": 1, "beta": 1}, [2, 3]),
        (GROUP, {"groups": 3, "epsilon": 1e-5}, [2, 3]),
        *((operator, {"epsilon": 1e-5}, [0, 1, 2, 3, 4, 5]) for operator in (LAYER, RMS, L2)),
    ],
)
def test_nan_spoils_only_what_depends_on_it(operator, attributes, spoiled):
    output = define(operator, [[1, 2, nan, 4, 5, 6], [1, 2, 3, 4, 5, 6]], **attributes)
    assert np.flatnonzero(np.isnan(output)).tolist() == spoiled
