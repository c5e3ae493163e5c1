"""The verdicts and the errors that inspect reports."""

import numpy as np
import pytest

from normserve.errors import Invalid
from tests.models.float16.jobs import inspect, rows
from tests.models.float16.strict import Arithmetic, worst_row
from tests.models.norms.spellings import SHAPE, WIDTH, Spelling, model_of
from tests.models.onnx.models import Net


def one_norm(epsilon, spelled):
    n = Net()
    x = n.input(*SHAPE, name="x")
    y = Spelling().write(n, x, SHAPE, epsilon=epsilon) if spelled else None
    return n.model(y or n.LayerNormalization(x, n.normal(WIDTH), epsilon=epsilon))


@pytest.mark.parametrize("spelled", [False, True])
@pytest.mark.parametrize(
    ("scale", "epsilon", "verdict"),
    [
        (1, 1e-5, "safe"),
        (0, 1e-3, "safe"),
        (30, 1e-5, "at_risk"),
        (1, 1e-12, "at_risk"),
        (200, 1e-5, "overflows"),
        (1e-4, 1e-12, "underflows"),
        (0, 1e-12, "underflows"),
    ],
)
def test_the_verdict(spelled, scale, epsilon, verdict):
    report = inspect(one_norm(epsilon, spelled), x := rows(SHAPE, scale))
    [norm] = report.norms
    assert (norm.float16, norm.epsilon, norm.peak) == (verdict, epsilon, pytest.approx(np.abs(x).max()))
    assert report.passed == (report.float16_error < 1e-2) == (verdict in ("safe", "at_risk"))


@pytest.mark.parametrize("scale", [1, 90])
@pytest.mark.parametrize("name", ["nodes", "llama", "LayerNormalization"])
def test_the_error_is_that_of_strict_float16(name, scale):
    model, x = model_of(name), rows(SHAPE, scale)
    expected = worst_row(Arithmetic(model, True)(x=x)[0], Arithmetic(model, False)(x=x)[0])
    assert inspect(model, x).float16_error == pytest.approx(expected, rel=1e-2)


def test_a_norm_is_not_blamed_for_the_one_before_it():
    n = Net()
    first = Spelling().write(n, n.input(*SHAPE, name="x"), SHAPE)
    report = inspect(n.model(Spelling().write(n, first, SHAPE)), rows(SHAPE, 700))
    assert [norm.float16 for norm in report.norms] == ["overflows", "safe"]


@pytest.mark.parametrize(("gain", "verdict"), [(1, "unknown"), (1000, "overflows")])
def test_made_up_inputs_can_show_a_fault_but_not_safety(gain, verdict):
    n = Net()
    report = inspect(n.model(Spelling().write(n, n.Mul(n.input(None, None, WIDTH), n.floats(gain)), SHAPE)))
    assert [norm.float16 for norm in report.norms] == [verdict]
    assert "made up" in report.warnings[0]


def test_a_mask_of_minus_infinity_is_no_overflow():
    n = Net()
    x = n.input(*SHAPE, name="x")
    mask = np.where(np.arange(WIDTH) % 2, np.finfo(np.float32).min, 0).astype(np.float32)
    report = inspect(n.model(n.Add(n.Softmax(n.Add(x, mask)), Spelling().write(n, x, SHAPE))), rows(SHAPE, 700))
    assert (report.norms[0].float16, report.overflow) == ("overflows", None)


def test_a_model_that_does_not_run_is_listed_without_a_sample_and_refused_with_one():
    n = Net()
    model = n.model(Spelling().write(n, n.Unheard(n.input(*SHAPE, name="x"), domain="vendor"), SHAPE))
    report = inspect(model)
    assert ([norm.float16 for norm in report.norms], report.float16_error) == (["unknown"], None)
    assert "Unheard" in report.warnings[0]
    with pytest.raises(Invalid, match=r"does not run on the sample '0\.npz'.*Unheard"):
        inspect(model, rows(SHAPE))


def test_made_up_inputs_take_their_channels_from_the_layers_and_can_be_as_long_as_audio():
    n = Net()
    frames = n.conv(n.input(None, None, None), 5, 4, (400,), strides=[160])
    report = inspect(n.model(n.InstanceNormalization(frames, n.normal(4), n.normal(4))))
    assert report.norms[0].peak > 0


def test_a_model_that_made_up_inputs_do_not_fit_asks_for_a_sample_and_names_its_node():
    n = Net()
    [warning] = inspect(n.model(n.Reshape(n.input(None, None, None, None), [11]))).warnings
    assert ("'reshape1'" in warning, warning.endswith("a sample may help")) == (True, True)
