"""Builds small ONNX models with seeded weights, and judges a fold with ONNX's checker and ONNX Runtime."""

import os
from collections import Counter

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

NORM = "BatchNormalization"


class Net:
    """`net.Conv(x, w, group=2)` adds a node called conv1 and gives its output's name. Arrays become initializers."""

    def __init__(self, opset=17, dtype=np.float32, ir_version=8, seed=0):
        self.opset, self.dtype, self.ir_version = opset, np.dtype(dtype), ir_version
        self.random = np.random.default_rng(seed)
        self.nodes, self.inputs, self.initializers, self.functions = [], [], [], []
        self.counts = Counter()

    def name(self, stem):
        self.counts[stem] += 1
        return f"{stem}{self.counts[stem]}"

    def info(self, name, shape=None, dtype=None):
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype or self.dtype))
        return helper.make_tensor_value_info(name, kind, shape)

    def input(self, *shape, dtype=None, name=None):
        self.inputs.append(self.info(name or self.name("x"), shape, dtype))
        return self.inputs[-1].name

    def constant(self, array, name=None):
        self.initializers.append(numpy_helper.from_array(np.asarray(array), name or self.name("c")))
        return self.initializers[-1].name

    def floats(self, values):
        return np.asarray(values, self.dtype)

    def normal(self, *shape):
        return self.floats(self.random.standard_normal(shape))

    def node(self, op_type, *inputs, outputs=1, **attributes):
        name = self.name("bn" if op_type == NORM else op_type.lower())
        results = [f"{name}_out{index or ''}" for index in range(outputs)]
        inputs = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        self.nodes.append(helper.make_node(op_type, inputs, results, name, **attributes))
        return results[0] if outputs == 1 else results

    def __getattr__(self, op_type):
        return lambda *inputs, **attributes: self.node(op_type, *inputs, **attributes)

    def statistics(self, *shape):
        var = self.floats(self.random.uniform(0.3, 2, shape))
        return {"gamma": self.normal(*shape), "beta": self.normal(*shape), "mean": self.normal(*shape), "var": var}

    def bn(self, x, *shape, epsilon=1e-3, **given):
        parameters = self.statistics(*shape)
        parameters |= {key: given.pop(key) for key in parameters if key in given}
        return self.node(NORM, x, *parameters.values(), epsilon=epsilon, **given)

    def conv(self, x, inputs, outputs, kernel=(3, 3), bias=True, **attributes):
        weights = self.normal(outputs, inputs // attributes.get("group", 1), *kernel)
        return self.Conv(x, weights, *[self.normal(outputs)][:bias], **attributes)

    def stem(self, channels=4, extents=(2, 6, 6), **attributes):
        """A convolution on a new input of 3 channels."""
        return self.conv(self.input(extents[0], 3, *extents[1:]), 3, channels, **attributes)

    def nested(self, build):
        """The nodes that `build` adds, and what it returns."""
        outer, self.nodes = self.nodes, []
        result = build()
        inner, self.nodes = self.nodes, outer
        return inner, result

    def subgraph(self, build, inputs=()):
        nodes, outputs = self.nested(build)
        outputs = [outputs] if isinstance(outputs, str) else outputs
        return helper.make_graph(nodes, self.name("graph"), inputs, [onnx.ValueInfoProto(name=o) for o in outputs])

    def function(self, name, inputs, build, attributes=(), defaults=()):
        nodes, outputs = self.nested(build)
        outputs = [outputs] if isinstance(outputs, str) else outputs
        self.functions.append(
            helper.make_function("local", name, inputs, outputs, nodes, self.imports("local"), attributes, defaults)
        )

    def imports(self, *domains):
        return [helper.make_opsetid("", self.opset), *(helper.make_opsetid(each, 1) for each in domains)]

    def model(self, outputs, ranks=None):
        """`ranks` is for outputs whose rank ONNX cannot infer."""
        outputs = [outputs] if isinstance(outputs, str) else outputs
        listed = [helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in self.initializers]
        inputs = self.inputs + (listed if self.ir_version < 4 else [])
        graph = helper.make_graph(self.nodes, "net", inputs, list(map(self.info, outputs)), self.initializers)
        imports = self.imports(
            *sorted({node.domain for node in self.nodes} - {""} | {f.domain for f in self.functions})
        )
        model = helper.make_model(graph, opset_imports=imports, ir_version=self.ir_version, functions=self.functions)
        for output, inferred in zip(
            model.graph.output, onnx.shape_inference.infer_shapes(model).graph.output, strict=True
        ):
            known = inferred.type.tensor_type.HasField("shape")
            output.CopyFrom(inferred if known else self.info(output.name, [None] * (ranks or 4)))
        return model


def all_nodes(model):
    bodies = [model.graph, *model.functions]
    for body in bodies:
        for node in body.node:
            yield node
            bodies.extend(attribute.g for attribute in node.attribute if attribute.HasField("g"))


def count(model, *op_types):
    return sum(node.op_type in op_types for node in all_nodes(model))


def session(model):
    """With optimizations off. The operator that no runtime knows is read as Tanh."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for node in all_nodes(model):
        if node.op_type == "Opaque":
            node.op_type, node.domain = "Tanh", ""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def error_between(original, folded, spread=1.0, trials=3):
    """The largest error over seeded inputs, with other open extents, conditions and trip counts in each trial."""
    first, second, worst = session(original), session(folded), 0.0
    overridable = first.get_overridable_initializers() if original.ir_version >= 4 else []
    for trial in range(trials):
        random, feeds = np.random.default_rng(trial), {}
        for each in first.get_inputs() + overridable:
            shape = [d if isinstance(d, int) else 3 + trial + axis for axis, d in enumerate(each.shape)]
            kind = each.type[len("tensor(") : -1]
            if kind in ("bool", "int64"):
                feeds[each.name] = np.full(shape, trial % 2 if kind == "bool" else trial + 1, kind)
            else:
                feeds[each.name] = np.asarray(random.standard_normal(shape) * spread, "f4" if kind == "float" else kind)
        for expected, actual in zip(first.run(None, feeds), second.run(None, feeds), strict=True):
            assert np.isfinite(expected).all()
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            difference = np.nan_to_num(np.abs(actual.astype(float) - expected), nan=np.inf).max()
            worst = max(worst, difference / (np.abs(expected.astype(float)).max() or 1))
    return worst


def assert_equivalent(original, folded, tolerance, spread=1.0):
    def interface(model):
        constants = {tensor.name for tensor in model.graph.initializer} if model.ir_version < 4 else ()
        inputs = [each for each in model.graph.input if each.name not in constants]
        return inputs, list(model.graph.output), list(model.opset_import), model.ir_version

    onnx.checker.check_model(folded, full_check=True)
    assert interface(folded) == interface(original)
    assert error_between(original, folded, spread) <= tolerance


def network(name):
    """One of the networks that the onnx wheel ships without weights, given random ones."""
    model = onnx.load(os.path.join(os.path.dirname(onnx.__file__), f"backend/test/data/light/light_{name}.onnx"))
    graph, random = model.graph, np.random.default_rng(0)
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    fills = {node.output[0]: stored.pop(node.input[0]) for node in graph.node if node.op_type == "ConstantOfShape"}
    nodes = [node for node in graph.node if node.op_type != "ConstantOfShape"]
    positive = {node.input[4] for node in nodes if node.op_type == NORM}
    for output, shape in fills.items():
        values = random.standard_normal(shape, np.float32)
        if output in positive:
            values = 0.5 + np.abs(values)
        stored[output] = values / np.float32(np.sqrt(np.prod(shape[1:])))
    read = {each for node in nodes for each in node.input}
    tensors = [numpy_helper.from_array(array, key) for key, array in stored.items() if key in read]
    constants = {tensor.name for tensor in graph.initializer}
    inputs = [each for each in graph.input if each.name not in constants]
    outputs = list(graph.output)
    if nodes[-1].op_type == "Softmax":  # which would flatten a difference
        outputs[0].name = nodes.pop().input[0]
    graph = helper.make_graph(nodes, name, inputs, outputs, tensors)
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=4)
