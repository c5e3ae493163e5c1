"""Strict float16 as docs/float16.md and the docstring of models/float16/trace.py define it.

It shares no code with the product, so it can serve as an oracle.
"""

import numpy as np
import onnx
import onnx.inliner
from onnx import TensorProto, helper, numpy_helper

from tests.models.norms.spellings import along
from tests.models.onnx.models import Net, session

FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16)
MOVES = ("Cast", "Constant", "Expand", "Flatten", "Identity", "Reshape", "Transpose", "If", "Loop")
"""These compute nothing, so they do not flush a subnormal input."""
ROW_NORMS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")


def worst_row(actual, expected, axes=(-1,), least=0.0):
    """The largest relative error of a row. A row counts as having a root mean square of at least `least`."""
    actual, expected = actual.astype(float), expected.astype(float)
    wrong, right = (np.sqrt(np.mean(np.square(each), axis=tuple(axes))) for each in (actual - expected, expected))
    return np.nan_to_num(wrong / np.maximum(right, least or 1e-30), nan=np.inf).max()


class Arithmetic:
    """Runs a model with all of its floats as float32. If `strict`, each constant and each result is rounded."""

    def __init__(self, model, strict):
        self.strict, self.exact = strict, set()
        model = onnx.inliner.inline_local_functions(model) if model.functions else _copy(model)
        self.n = Net(next(each.version for each in model.opset_import if not each.domain))
        self.n.name = lambda stem, name=self.n.name: name(f"strict_{stem}")
        self._rewrite(model.graph, {})
        model.graph.initializer.extend(self.n.initializers)
        self.session = session(model)

    def __call__(self, **inputs):
        feed = {name: self._constant(array) for name, array in inputs.items()}
        return self.session.run(None, feed)

    def _constant(self, array):
        if array.dtype.kind != "f":
            return array
        return (np.clip(array, -65504, 65504).astype(np.float16) if self.strict else array).astype(np.float32)

    def _rewrite(self, graph, types):
        n, outer = self.n, self.n.nodes
        n.nodes = []
        for tensor in graph.initializer:
            tensor.CopyFrom(numpy_helper.from_array(self._constant(numpy_helper.to_array(tensor)), tensor.name))
            types[tensor.name] = helper.make_tensor_type_proto(tensor.data_type, None)
        for info in (*graph.input, *graph.output):
            if info.type.tensor_type.elem_type in FLOATS:
                info.type.tensor_type.elem_type = TensorProto.FLOAT
        types |= {
            info.name: helper.make_tensor_type_proto(info.type.tensor_type.elem_type, None) for info in graph.input
        }
        del graph.value_info[:]
        for node in map(_copy, graph.node):
            for each in node.attribute:
                if each.HasField("g"):
                    self._rewrite(each.g, types)
                elif each.HasField("t"):
                    each.t.CopyFrom(numpy_helper.from_array(self._constant(numpy_helper.to_array(each.t))))
                elif each.name == "to" and each.i in FLOATS:
                    each.i = TensorProto.FLOAT
            float32 = helper.make_tensor_type_proto(TensorProto.FLOAT, None)
            if "Normalization" in node.op_type or node.domain or any(each.HasField("g") for each in node.attribute):
                types |= dict.fromkeys(node.output, float32)
            else:
                schema = onnx.defs.get_schema(node.op_type, n.opset)
                found = onnx.shape_inference.infer_node_outputs(schema, node, {k: types[k] for k in node.input if k})
                types |= {k: helper.make_tensor_type_proto(v.tensor_type.elem_type, None) for k, v in found.items()}
            start = len(n.nodes)
            if self.strict and self._spell(node):
                last = n.nodes[-1]
                self._round(start, types, lambda each, last=last: each is last)
            elif self.strict:
                self._with_narrow_sum(node)
                last = n.nodes[-1]
                self._round(start, types, lambda each, last=last: each is last and each.op_type not in MOVES)
            else:
                n.nodes.append(node)
        del graph.node[:]
        graph.node.extend(n.nodes)
        n.nodes = outer

    def _with_narrow_sum(self, node):
        """Writes a node so that the total of a reduction is a result of its own, which is then rounded."""
        n, name = self.n, node.output[0]
        if node.op_type not in ("ReduceMean", "ReduceL2"):
            n.nodes.append(node)
            return
        last, node.output[0] = "Sqrt" if node.op_type == "ReduceL2" else "Mean of sum", n.name("total")
        node.op_type = "ReduceSumSquare" if last == "Sqrt" else "ReduceSum"
        if node.op_type == "ReduceSum" and n.opset >= 13:
            for each in [each for each in node.attribute if each.name == "axes"]:
                node.input.append(n.constant(np.array(each.ints)))
                node.attribute.remove(each)
        n.nodes.append(node)
        if last == "Sqrt":
            n.nodes.append(helper.make_node("Sqrt", node.output, [name]))
        else:
            count = n.Cast(n.Div(n.Size(node.input[0]), n.Size(node.output[0])), to=TensorProto.FLOAT)
            self.exact.update(each.output[0] for each in n.nodes[-4:])
            n.nodes.append(helper.make_node("Div", [node.output[0], count], [name]))

    def _round(self, start, types, flushes):
        n = self.n
        nodes, n.nodes[start:] = n.nodes[start:], []
        for node in nodes:
            n.nodes.append(node)
            for index, name in enumerate(node.output):
                known = types[name].tensor_type.elem_type if name in types else TensorProto.FLOAT
                if name and known == TensorProto.FLOAT and node.op_type != "Shape" and name not in self.exact:
                    node.output[index] = n.name("wide")
                    half = n.Cast(node.output[index], to=TensorProto.FLOAT16)
                    result = n.Cast(half, to=TensorProto.FLOAT)
                    if flushes(node):
                        result = n.Where(n.Less(n.Abs(result), np.float32(2**-14)), np.float32(0), result)
                    n.nodes.append(helper.make_node("Identity", [result], [name]))

    def _spell(self, node):
        """Writes a norm operator as the nodes that it stands for. Group and instance norms must have rank 3."""
        n, kind = self.n, node.op_type
        given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        x, *parameters = node.input or [None]
        epsilon = self._constant(np.float32(given.get("epsilon", 1e-5)))

        def normalized(x, axes, centred=True):
            x = n.Sub(x, along(n, "ReduceMean", x, axes)) if centred else x
            variance = along(n, "ReduceMean", n.Mul(x, x), axes)
            if kind == "RMSNormalization":
                self._with_narrow_sum(n.nodes.pop())
            return n.Div(x, n.Sqrt(n.Add(variance, epsilon)))

        if kind.startswith("Skip"):
            kind, (skip, *parameters) = kind.removeprefix("Skip"), parameters
            bias = parameters[2 if kind == "LayerNormalization" else 1 :]
            parameters = parameters[: len(parameters) - len(bias)]
            x = n.Sum(x, skip, *bias)
            n.nodes += [helper.make_node("Identity", [x], [name]) for name in node.output[3:]]
        if kind in ("InstanceNormalization", "GroupNormalization", "BatchNormalization"):
            shape = (-1, 1, 1) if kind == "BatchNormalization" else (-1, 1)
            parameters = [n.Reshape(each, np.array(shape)) for each in parameters]
        if kind in ROW_NORMS:
            y = normalized(x, range(given.get("axis", -1), 0), kind == "LayerNormalization")
        elif kind == "InstanceNormalization":
            y = normalized(x, [2])
        elif kind == "GroupNormalization":
            y = n.Reshape(normalized(n.Reshape(x, np.array([0, given["num_groups"], -1])), [2]), n.Shape(x))
        elif kind == "BatchNormalization":  # of rank 4
            y = n.Div(n.Sub(x, parameters[2]), n.Sqrt(n.Add(parameters[3], epsilon)))
        elif kind == "LpNormalization":
            y = n.Div(x, n.Max(n.Sqrt(along(n, "ReduceSum", n.Mul(x, x), [given.get("axis", -1)])), np.float32(2**-24)))
        elif kind == "MeanVarianceNormalization":
            x = n.Sub(x, along(n, "ReduceMean", x, given["axes"]))
            y = n.Div(x, n.Sqrt(along(n, "ReduceMean", n.Mul(x, x), given["axes"])))
        else:
            return False
        for op_type, parameter in zip(("Mul", "Add"), parameters, strict=False):
            y = n.node(op_type, y, parameter)
        n.nodes.append(helper.make_node("Identity", [y], node.output[:1]))
        return True


def _copy(message):
    copy = type(message)()
    copy.CopyFrom(message)
    return copy
