"""The comparator: whole models and cut-out subgraphs, on any runner and by any error measure."""

import numpy as np
import onnx_ir as ir
import pytest

from normserve.models.accuracy import peak_errors, row_errors
from normserve.models.float16.trace import Trace, Weights
from normserve.models.norms.facts import GraphFacts
from normserve.models.norms.find import find_norms
from normserve.models.onnx.comparator import InputsRejected, RunInputs, run_original
from normserve.models.onnx.editor import Editor
from normserve.models.onnx.graph import UniqueNames
from normserve.models.onnx.inputs import input_types
from normserve.models.onnx.runtime import OrtRunner, RunnableModel
from normserve.models.onnx.subgraph import NodeSnapshot, Subgraph
from tests.models.onnx.models import Net, onnx


def editor_of(proto):
    model = ir.serde.deserialize_model(proto)
    return Editor(model, UniqueNames(model, set()))


def runner_of(proto, *provider, **options):
    return OrtRunner(RunnableModel(proto.SerializeToString()), *provider, **options)


def inputs_of(proto, *samples):
    return RunInputs(input_types(editor_of(proto).model), samples)


def scaled_rows(factors):
    net = Net()
    return net.model(net.Mul(net.input(2, 4, name="x"), net.floats(factors)))


def test_the_measure_decides_whether_a_faint_row_counts(tmp_path):
    np.save(sample := tmp_path / "x.npy", np.float32([[10] * 4, [1] * 4]))
    original, rewritten = scaled_rows([[1], [1]]), scaled_rows([[1], [1.5]])
    baseline = run_original(runner_of(original), inputs_of(original, sample))
    for measure, error in [(peak_errors, 0.05), (row_errors, 0.5)]:
        assert list(baseline.compare(runner_of(rewritten), measure)[0].values()) == [pytest.approx(error)]


def test_the_error_is_that_of_the_worst_run(tmp_path):
    samples = [tmp_path / f"{index}.npy" for index in range(3)]
    for sample, size in zip(samples, (10, 2, 5), strict=True):
        np.save(sample, np.float32([[size] * 4, [1] * 4]))
    original = scaled_rows([[1], [1]])
    baseline = run_original(runner_of(original), inputs_of(original, *samples))
    errors, outputs = baseline.compare(runner_of(scaled_rows([[1], [2]])), peak_errors)
    assert (list(errors.values()), len(outputs)) == ([0.5], 3)


def test_seeded_values_are_tried_in_several_sizes_and_a_sample_that_does_not_run_is_named(tmp_path):
    net = Net()
    model = net.model(net.Reshape(net.input("N", "T"), [224]))
    assert run_original(runner_of(model), inputs_of(model)).inputs.dynamic_sizes == (1, 224)
    np.save(good := tmp_path / "good.npy", np.zeros((2, 112), np.float32))
    np.save(bad := tmp_path / "bad.npy", np.zeros((2, 3), np.float32))
    with pytest.raises(InputsRejected) as caught:
        run_original(runner_of(model), inputs_of(model, good, bad))
    assert caught.value.sample == bad


def test_a_provider_chooses_how_the_model_is_run(tmp_path):
    def optimizing_cpu(options):
        options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
        return ["CPUExecutionProvider"]

    net = Net()
    model = net.model(net.bn(net.stem(), 4))
    errors, _ = run_original(runner_of(model), inputs_of(model)).compare(runner_of(model, optimizing_cpu), peak_errors)
    assert max(errors.values()) < 1e-5
    assert "BatchNormalization" not in [node.op_type for node in onnx.load(tmp_path / "optimized.onnx").graph.node]


@pytest.mark.parametrize(("gain", "overflows"), [(1, False), (1000, True)])
def test_a_norm_that_is_cut_out_runs_on_its_real_input_in_the_float16_simulation(tmp_path, gain, overflows):
    net = Net()
    hidden = net.Mul(net.input(2, 64, name="x"), net.floats(gain))
    model = net.model(net.Tanh(normalized := net.LayerNormalization(hidden, net.normal(64))))
    values = runner_of(model, values=[hidden, normalized]).run(inputs_of(model).feed(0))
    np.save(sample := tmp_path / "hidden.npy", values[hidden][0])

    editor = editor_of(model)
    [norm] = [node for node in editor.model.graph if node.op_type == "LayerNormalization"]
    subgraph = Subgraph(editor, [NodeSnapshot.of(norm)])
    cut_out = subgraph.model([output := subgraph.name(norm.outputs[0])])
    proto = onnx.ModelProto.FromString(cut_out.model)
    baseline = run_original(OrtRunner(cut_out), inputs_of(proto, sample))
    np.testing.assert_array_equal(baseline.outputs[0][output], values[normalized])

    simulation = Trace(find_norms(GraphFacts(editor_of(proto))), Weights(), strict=True)
    error = baseline.compare(simulation, row_errors)[0][output]
    assert error > 0.5 if overflows else 0 < error < 1e-2
