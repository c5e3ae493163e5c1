"""An error that is too large fails the command, and the report says where it enters."""

import pytest

from tests.models.float16.jobs import repair, rows
from tests.models.float16.real_runtimes import PLUGINS, needs
from tests.models.norms.spellings import SHAPE, WIDTH, Spelling
from tests.models.onnx.models import Net


def lossy_model():
    """Two Adds lose digits to a large offset. The first loses more, but its branch hardly reaches the output."""
    n = Net()
    x = n.input(*SHAPE, name="x")
    x = n.Add(x, n.Mul(n.Sub(n.Add(x, n.floats(8000)), n.floats(8000)), n.floats(1e-3)))
    for layer in range(12):
        x = n.MatMul(Spelling().write(n, x, SHAPE), n.normal(WIDTH, WIDTH) / 6)
        if layer == 7:
            x = n.Add(x, n.floats(700))
            n.nodes[-1].name = "lossy"
            x = n.Sub(n.Relu(x), n.floats(700))
    return n.model(x)


def test_the_node_where_the_error_enters_is_named_and_the_model_is_written():
    _, report = repair(lossy_model(), rows(SHAPE))
    assert (report.error_source, report.overflow, report.passed, report.written) == ("lossy", None, False, True)
    assert "lossy" in report.summary


def test_a_larger_error_can_be_accepted():
    _, report = repair(lossy_model(), rows(SHAPE), max_float16_error=0.5)
    assert (report.float16_error_after > 0.05, report.error_source, report.passed) == (True, None, True)


@pytest.mark.slow
@pytest.mark.parametrize("runtime", PLUGINS)
def test_the_node_is_found_on_a_target(runtime):
    needs(runtime)
    _, report = repair(lossy_model(), rows(SHAPE), target=[runtime])
    assert (report.error_source, report.passed) == ("lossy", False)
