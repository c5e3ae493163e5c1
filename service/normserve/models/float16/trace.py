"""Simulates float16: builds a copy of a model, called a trace, that ONNX Runtime runs in float32 or in strict float16.

ONNX Runtime's CPU provider computes even a float16 model in float32, and so hides what goes wrong. A trace therefore
holds all floats as float32, and rounds them itself with a Cast to float16 and back. In strict float16:

    every constant is rounded to float16, and saturates at ±65,504;
    every node's result is rounded to float16, whatever type it declares, and flushed to zero if it is subnormal;
    the total of a reduction is rounded too, before a mean divides it or ReduceL2 takes its root;
    a norm operator is replaced by the plain nodes that it stands for. These flush nothing, and keep wide sums unless
    the operator is RMSNormalization.

A trace can carry probes. A probe reduces a tensor to one number, its reading, so that a run keeps no tensor in memory
longer than the model itself would. Large weights are fed as inputs, which ONNX Runtime reads without copying them.

Inputs and constants are not flushed, nor are the results of nodes that only move or cast numbers. The sums inside
ReduceL2 and ReduceSumSquare are rounded like any other reduction's, while MatMul, Conv and pooling keep wide sums. The
sum in RMSNormalization is rounded because some runtimes expand that operator into nodes.
"""

import re
from collections import ChainMap
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from normserve.models.accuracy import RunOutputs
from normserve.models.norms.builder import NodeBuilder
from normserve.models.norms.find import Findings
from normserve.models.norms.formula import FLOAT16_MAX, FLOAT16_SMALLEST, FLOAT16_SMALLEST_NORMAL
from normserve.models.norms.operators import MAX_INPUTS, BatchNorm, NormOperator, RuntimeGroupNorm
from normserve.models.onnx.constants import FLOATS
from normserve.models.onnx.file import read_tensor
from normserve.models.onnx.graph import op, operand
from normserve.models.onnx.runtime import Feed, OrtRunner, RunnableModel, Unrunnable

Key = Any
"""Identifies a probe. The code that adds the probe chooses it."""

NEVER_RAN = -1.0
"""The reading of a probe in a branch or a loop that no run entered."""

_MAX_INLINE_ELEMENTS = 256
_FLOAT = onnx.TensorProto.FLOAT
_EXACT_OPERATORS = frozenset(
    "Abs Concat Expand Flatten Gather GatherElements GatherND Identity Max MaxPool Min Neg ReduceMax ReduceMin Relu "  # noqa: SIM905
    "Reshape Slice Split Squeeze Tile Transpose Unsqueeze Where If Loop Scan".split()
)
"""These only select or rearrange the numbers that they get, so their results need no rounding."""
_RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial")


class Weights:
    """A cache of a model's large tensors as arrays, shared by all of its traces. External data is memory-mapped."""

    def __init__(self) -> None:
        self._arrays: dict[ir.TensorProtocol, np.ndarray] = {}
        self._files: dict[Any, np.ndarray] = {}

    def array(self, tensor: ir.TensorProtocol) -> np.ndarray:
        if isinstance(tensor, ir.ExternalTensor):
            if tensor.path not in self._files:
                self._files[tensor.path] = np.memmap(tensor.path, np.uint8, "r")
            data = self._files[tensor.path][tensor.offset or 0 :][: tensor.nbytes]
            return np.asarray(data).view(tensor.dtype.numpy()).reshape(tensor.shape.numpy())
        if tensor not in self._arrays:
            self._arrays[tensor] = read_tensor(tensor)
        return self._arrays[tensor]


class TraceBuilder(NodeBuilder):
    """Adds nodes to a trace, and refers to values by name. A strict builder rounds each result to float16."""

    def __init__(self, trace: "Trace", strict: bool, inside: NormOperator | None = None) -> None:
        """`inside` is the norm operator whose steps this builder writes, if there is one."""
        super().__init__(trace.facts.opset, np.dtype(np.float32))
        self.trace, self.strict, self.inside = trace, strict, inside

    def within(self, operator: NormOperator) -> "TraceBuilder":
        return TraceBuilder(self.trace, self.strict, operator)

    def node(self, op_type: str, inputs: Sequence[str | None], attributes: dict[str, Any]) -> str:
        name = self.trace.add(op_type, [each or "" for each in inputs], attributes)
        integers = self.trace.integers
        if op_type == "Shape" or (attributes["to"] != _FLOAT if op_type == "Cast" else inputs[0] in integers):
            integers.add(name)
            return name
        return self._result(op_type, inputs[0] or "", name)

    def _result(self, op_type: str, x: str, name: str, flush: bool = True) -> str:
        """What float16 makes of `name`, the exact result of a node whose first input is `x`."""
        if not self.strict or op_type in _EXACT_OPERATORS:
            return name
        fp32, add = self.trace.fp32, self.trace.add
        if op_type == "ReduceL2":
            name = fp32("Sqrt", self.rounded(fp32("Mul", name, name)))
        elif op_type == "ReduceMean" and (self.inside is None or self.inside.narrow_sum):
            count = fp32("Div", *(add("Cast", [add("Size", [each], {})], {"to": _FLOAT}) for each in (x, name)))
            name = fp32("Div", self.rounded(fp32("Mul", name, count)), count)
        name = self.rounded(name)
        return self._flushed(name) if flush and not self.inside and op_type not in ("Cast", "CastLike") else name

    def _flushed(self, name: str) -> str:
        if not self.strict:
            return name
        fp32 = self.trace.fp32
        is_normal = fp32("Greater", fp32("Abs", name), FLOAT16_SMALLEST_NORMAL - FLOAT16_SMALLEST / 2)
        return fp32("Mul", name, fp32("Cast", is_normal, to=_FLOAT))

    def constant(self, array: np.ndarray) -> str:
        is_float = ir.DataType.from_numpy(array.dtype) in FLOATS
        return self.trace.initializer(self._as_float32(array) if is_float else array)

    def _as_float32(self, array: np.ndarray) -> np.ndarray:
        """A float constant as float32, rounded to float16 first if this builder is strict."""
        with np.errstate(over="ignore"):
            fp32 = array.astype(np.float32)
        return np.clip(fp32, -FLOAT16_MAX, FLOAT16_MAX).astype(np.float16).astype(np.float32) if self.strict else fp32

    def rounded(self, name: str, saturate: bool = False) -> str:
        if not self.strict:
            return name
        name = self.trace.fp32.clip(name, -FLOAT16_MAX, FLOAT16_MAX) if saturate else name
        return self.trace.add(
            "Cast", [self.trace.add("Cast", [name], {"to": onnx.TensorProto.FLOAT16})], {"to": _FLOAT}
        )

    def read(self, value: ir.Value | None) -> str:
        """The name in the trace of one of the model's values, rounded if this builder is strict."""
        trace, facts = self.trace, self.trace.facts
        if value is None:
            return ""
        if (value, self.strict) not in trace.names:
            tensor = facts.constants.stored(value) if op(value.producer()) in ("", "Constant") else None
            if (value, False) in trace.names:
                name = trace.names[value, False]
                name = self.rounded(name, value in facts.constants) if facts.is_float(value) else name
            elif tensor is not None:
                name = self._stored(tensor)
            else:
                raise Unrunnable(f"{value.name} is a sparse tensor")
            trace.names[value, self.strict] = name
            if not facts.is_float(value):
                trace.integers.add(name)
        return trace.names[value, self.strict]

    def _stored(self, tensor: ir.TensorProtocol) -> str:
        """Adds a stored constant: a small one as an initializer, and a large one as an input that is fed."""
        feedable = tensor.dtype.numpy().kind in "fiub" and tensor.dtype.numpy().isbuiltin
        if tensor.size <= _MAX_INLINE_ELEMENTS or not (feedable or tensor.dtype is ir.DataType.BFLOAT16):
            return self.constant(read_tensor(tensor))
        name = self.trace.weight(tensor)
        if tensor.dtype not in FLOATS:
            return name
        fp32 = self.trace.add("Cast", [name], {"to": _FLOAT}) if tensor.dtype.bitwidth != 32 else name
        return fp32 if tensor.dtype is ir.DataType.FLOAT16 else self.rounded(fp32, saturate=True)

    def inputs_of(self, node: ir.Node) -> list[str | None]:
        return [self.read(operand(node, index)) or None for index in range(MAX_INPUTS)]

    def copy(self, node: ir.Node) -> None:
        """Copies one of the model's nodes into the trace."""
        trace, facts = self.trace, self.trace.facts
        operator = trace.findings.operators.get(node)
        # ONNX Runtime has no CPU kernel for its own group norms, so those are spelled out in float32 too.
        spelled = operator is not None and (self.strict or isinstance(operator, RuntimeGroupNorm))
        gives_running_statistics = isinstance(operator, BatchNorm) and any(map(operator.output_is_used, (1, 2, 3, 4)))
        if operator and spelled and not gives_running_statistics:
            for index, name in operator.spell(self.within(operator), self.inputs_of(node)).items():
                name = name if name in trace.integers else self._flushed(name)
                trace.names.update({(value, self.strict): name for value in node.outputs[index : index + 1]})
            return
        proto = onnx.NodeProto(op_type=node.op_type, domain=node.domain, overload=node.overload, name=trace.fresh(node))
        proto.input.extend(map(self.read, node.inputs))
        if self.strict and op(node) in ("ReduceL2", "ReduceSumSquare") and facts.is_float(operand(node, 0)):
            x = proto.input[0]  # round each square
            proto.input[0] = trace.fp32("Sqrt", self.rounded(trace.fp32("Mul", x, x)))
        proto.output.extend(trace.fresh() if value.name else "" for value in node.outputs)
        outputs = list(proto.output)
        graphs = {}
        for each in node.attributes.values():
            if each.type is ir.AttributeType.GRAPH:
                graphs[each.name] = each.as_graph()
            else:
                proto.attribute.append(self._attribute(node, each))
        if op(node) in _RANDOM and "seed" not in node.attributes:  # so that all traces draw the same numbers
            proto.attribute.append(onnx.helper.make_attribute("seed", float(next(trace.seeds))))
        if graphs:
            trace.add_with_subgraphs(proto, graphs)
        else:
            trace.graph.node.append(proto)
        for value, name in zip(node.outputs, outputs, strict=True):
            if not facts.is_float(value):
                trace.integers.add(name)
            elif name:
                name = self._result(op(node), next(iter(proto.input), ""), name, flush=value not in facts.constants)
            trace.names[value, self.strict] = name

    def _attribute(self, node: ir.Node, given: ir.Attr) -> onnx.AttributeProto:
        """Copies an attribute. A float tensor, or the name of a float dtype, becomes float32."""
        if given.type is ir.AttributeType.TENSOR and given.value.dtype in FLOATS:
            tensor = onnx.numpy_helper.from_array(self._as_float32(read_tensor(given.value)))
            return onnx.helper.make_attribute(given.name, tensor)
        names_type = given.name in ("to", "dtype", "output_dtype") and given.type is ir.AttributeType.INT
        if names_type and given.value in FLOATS:
            return onnx.helper.make_attribute(given.name, _FLOAT)
        return ir.serde.serialize_attribute(given)


class Trace:
    """A runnable copy of the model that `findings` describes. It is a `Runner`, so the comparator can use it."""

    def __init__(
        self,
        findings: Findings,
        weights: Weights,
        *,
        strict: bool,
        after_node: Callable[["Trace", ir.Node], None] = lambda trace, node: None,
    ) -> None:
        """`after_node` is called after each node is copied, and may add probes. Raises Unrunnable if the copy fails."""
        self.findings, self.facts = findings, findings.facts
        self.fp32, self.strict = TraceBuilder(self, False), TraceBuilder(self, True)
        self.own = self.strict if strict else self.fp32
        """The builder that copies the model's own nodes. Probes may use either builder."""
        self.names: MutableMapping[tuple[ir.Value, bool], str] = ChainMap()
        """The name in the trace of each value of the model, by the value and whether it is rounded to float16."""
        self.integers: set[str] = set()
        """The names of the values that are not floats, and so are never rounded."""
        self.seeds = count()
        self._weights, self._after_node = weights, after_node
        self._numbers = count()
        self._constants: dict[object, str] = {}
        self._fed: Feed = {}
        self._probes: dict[tuple[Key, ...], str] = {}
        """The name of each vector of readings in the current graph, by the keys of its elements."""

        model = self.facts.editor.model
        imports = [onnx.helper.make_opsetid(*each) for each in model.opset_imports.items()]
        functions = map(ir.serde.serialize_function, model.functions.values())
        self._model = onnx.ModelProto(ir_version=max(model.ir_version, 4), opset_import=imports, functions=functions)
        self.graph = self._model.graph
        self._inputs = self._copy_graph(model.graph)
        outputs = zip(model.graph.outputs, self.graph.output, strict=True)
        self._outputs = {value.name or "": info.name for value, info in outputs}
        self._keys, self._readings = self._pack()
        if self._keys:
            self.graph.output.add(name=self._readings)
        self._readings_by_run: list[np.ndarray] = []
        self._runner = OrtRunner(RunnableModel(self._model.SerializeToString()), in_order=True)

    def run(self, feed: Feed) -> RunOutputs:
        """Returns the model's outputs under their own names. The readings of the probes are kept for `readings`."""
        arrays = dict(self._fed)
        for value, name in self._inputs.items():
            array = feed[value.name] if value.name in feed else self._weights.array(value.const_value)  # type: ignore[arg-type]
            arrays[name] = array.astype(np.float32, copy=False) if self.facts.is_float(value) else array
        try:
            outputs = self._runner.run(arrays)
        except Unrunnable as reason:  # strip the number that `fresh` appended to the node's name
            raise Unrunnable(re.sub(r"#\d+'", "'", str(reason))) from None
        self._readings_by_run += outputs[self._readings] if self._keys else []
        return {name: outputs[own] for name, own in self._outputs.items()}

    def readings(self, runs: int) -> dict[Key, float]:
        """The largest reading of each probe in the last `runs` runs, and in every turn of a loop. A NaN is kept."""
        if not self._keys:
            return {}
        return dict(zip(self._keys, np.max(self._readings_by_run[-runs:], 0, initial=NEVER_RAN).tolist(), strict=True))

    def fresh(self, node: ir.Node | None = None) -> str:
        """A new name. A node's new name contains its old one, so that ONNX Runtime's messages still identify it."""
        return f"{node.name or '' if node else ''}#{next(self._numbers)}"

    def add(self, op_type: str, inputs: Iterable[str], attributes: dict[str, Any]) -> str:
        output = self.fresh()
        self.graph.node.append(onnx.helper.make_node(op_type, list(inputs), [output], **attributes))
        return output

    def initializer(self, array: np.ndarray) -> str:
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._constants:
            self._constants[key] = self.fresh()
            self._model.graph.initializer.append(onnx.numpy_helper.from_array(array, self._constants[key]))
            if array.dtype != np.float32:
                self.integers.add(self._constants[key])
        return self._constants[key]

    def weight(self, tensor: ir.TensorProtocol) -> str:
        """Adds a large tensor as an input, which every run feeds."""
        if tensor not in self._constants:
            name = self._constants[tensor] = self.fresh()
            array = self._weights.array(tensor)
            self._fed[name] = array.astype(np.float32) if tensor.dtype is ir.DataType.BFLOAT16 else array
            kind = ir.DataType.from_numpy(self._fed[name].dtype)
            self._model.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, array.shape))
        return self._constants[tensor]

    def probe(self, key: Key, reduction: str, name: str) -> None:
        """Adds a probe that applies `reduction` to the whole tensor `name` in every run."""
        self._probes[key,] = self.fp32("Reshape", self.fp32(reduction, name), (1,))

    def _copy_graph(self, graph: ir.Graph) -> dict[ir.Value, str]:
        self.graph.name = self.fresh()
        inputs = {value: self.fresh() for value in graph.inputs if value not in self.facts.constants}
        for value, name in inputs.items():
            self.graph.input.add(name=name).MergeFrom(_input_type(value))
            self.names[value, False] = name
        for node in graph:
            if not (op(node) == "Constant" and node.outputs and node.outputs[0] in self.facts.constants):
                self.own.copy(node)
                self._after_node(self, node)
        for value in graph.outputs:
            name = self.own.read(value)
            is_tensor = value in self.facts.dtypes  # a graph must compute each of its outputs itself
            self.graph.output.add(name=self.add("Identity", [name], {}) if is_tensor else name)
        return inputs

    def _pack(self) -> tuple[list[Key], str]:
        """Joins the readings of the current graph's probes into one vector. Returns their keys and its name."""
        keys = [key for group in self._probes for key in group]
        return keys, self.add("Concat", self._probes.values(), {"axis": 0}) if keys else ""

    def _never_ran(self, length: int) -> str:
        return self.initializer(np.full(length, NEVER_RAN, np.float32))

    def add_with_subgraphs(self, node: onnx.NodeProto, graphs: dict[str, ir.Graph]) -> None:
        """Adds an If, Loop or Scan with copies of its subgraphs. One more output carries their readings out."""
        outer = self.graph, self.names, self._probes
        packs = []
        for name, graph in graphs.items():
            self.graph = node.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
            self.names, self._probes = ChainMap({}, outer[1]), {}
            self._copy_graph(graph)
            packs.append((self.graph, *self._pack()))
        keys = tuple(key for _, own, _ in packs for key in own)
        if probed := bool(keys) and node.op_type in ("If", "Loop", "Scan"):
            for self.graph, own, readings in packs:
                parts = [readings if each is own else self._never_ran(len(each)) for _, each, _ in packs if each]
                self.graph.output.add(name=self.add("Concat", parts, {"axis": 0}))
            node.output.append(self.fresh())
            for each in node.attribute:
                if each.name in ("scan_output_axes", "scan_output_directions"):
                    each.ints.append(0)
        self.graph, self.names, self._probes = outer
        self.graph.node.append(node)
        if probed:
            fp32, shape = self.fp32, (-1, len(keys))
            turns = fp32(
                "Concat", *(fp32("Reshape", v, shape) for v in (node.output[-1], self._never_ran(len(keys)))), axis=0
            )
            # A sum times 0 keeps a NaN, which ReduceMax may drop.
            not_a_number = fp32("Mul", fp32.along("ReduceSum", turns, [0], keepdims=0), 0.0)
            self._probes[keys] = fp32("Add", fp32.along("ReduceMax", turns, [0], keepdims=0), not_a_number)


def _input_type(value: ir.Value) -> onnx.ValueInfoProto:
    """The type of an input in the trace: float32 for any float, and with its rank but no fixed dimensions."""
    if not isinstance(value.type, ir.TensorType):
        info = ir.serde.serialize_value(value)
        return onnx.ValueInfoProto(type=info.type) if info.HasField("type") else onnx.ValueInfoProto()
    extents = None if value.shape is None else [None] * len(value.shape)
    return onnx.ValueInfoProto(
        type=onnx.helper.make_tensor_type_proto(_FLOAT if value.dtype in FLOATS else value.type.dtype, extents)
    )
