"""Knows which values of a model are the same in every run, computes them on demand, and makes new constants."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from normserve.models import rounding
from normserve.models.onnx.file import read_tensor
from normserve.models.onnx.graph import label, op, operands, opset
from normserve.models.refusals import CannotRewrite
from normserve.operators.fuse_batch_normalization import WeightsFormat
from normserve.tensors import DType

FLOATS = {
    ir.DataType.FLOAT16: DType.FLOAT16,
    ir.DataType.BFLOAT16: DType.BFLOAT16,
    ir.DataType.FLOAT: DType.FLOAT32,
    ir.DataType.DOUBLE: DType.FLOAT64,
}
HALVES = {ir.DataType.FLOAT16, ir.DataType.BFLOAT16}

_PURE = frozenset(
    "Abs Add Cast CastLike Clip Concat ConstantOfShape DequantizeLinear Div Equal Exp Expand Flatten Gather Greater "  # noqa: SIM905
    "Identity Less Log MatMul Max Min Mul Neg Pad Pow QuantizeLinear Reciprocal ReduceL2 ReduceMax ReduceMean "
    "ReduceSum Relu Reshape Shape Sigmoid Slice Softplus Split Sqrt Squeeze Sub Sum Tanh Tile Transpose Unsqueeze "
    "Where".split()
)
"""The operators whose output counts as a constant if all of their inputs do."""
_MAX_GROWTH = 2**28
"""The most elements that computed constants may add, in total, beyond those of their inputs.

Without a limit, a tiny file could ask for a constant of any size.
"""
_EVALUATED_AS = {"QuantizeLinear": 21, "DequantizeLinear": 21}
"""The opset at which to evaluate these operators.

ONNX's evaluator lacks their early versions, and the later versions are supersets of those.
"""


@dataclass(frozen=True)
class Scaled:
    """Weights as the file has them, with the factors of all folds so far, so that the product is rounded only once."""

    source: ir.Value
    factors: rounding.Factors
    peak: float
    """The largest magnitude in the unscaled weights."""

    def times(self, factor: np.ndarray, weights_format: WeightsFormat, groups: int) -> "Scaled":
        key = weights_format, groups
        return Scaled(self.source, {**self.factors, key: self.factors.get(key, 1) * factor}, self.peak)


class Constants:
    """The constants of one model. `value in constants` says whether a value is one."""

    def __init__(self, model: ir.Model) -> None:
        self._opset = opset(model)
        self._stored: dict[ir.Value, ir.TensorProtocol] = {}
        """Initializers, the values of Constant nodes, and new constants."""
        self._computed: dict[ir.Value, np.ndarray | None] = {}
        """The values that nodes compute from constants. An entry is None until it is first read."""
        self._exact: dict[ir.Value, np.ndarray] = {}
        """The float64 values that new constants were rounded from."""
        self._growth = 0
        self.scaled: dict[ir.Value, Scaled] = {}
        self.dtypes: dict[ir.Value, ir.DataType] = {}
        """The dtypes of the values that are not constant. Shape inference fills this in."""
        for graph in model.graphs():
            for value in graph.initializers.values():
                # An initializer that is also an input is only a default, which a caller may override. The exception is
                # IR version 3, which had to list every initializer as an input.
                if value.const_value and (not value.is_graph_input() or model.ir_version < 4):
                    self._stored[value] = value.const_value
        for node in model.graph.all_nodes():
            self.notice(node)

    def notice(self, node: ir.Node) -> None:
        """Records the node's outputs as constants, if it is a Constant node or computes them from constants."""
        if op(node) == "Constant":
            with suppress(ValueError, TypeError, IndexError):
                # get_const_tensor would rename the node's own tensor.
                tensor = node.attributes.get_tensor("value") or ir.convenience.get_const_tensor(node.outputs[0])
                self._stored |= {node.outputs[0]: tensor} if tensor is not None else {}
        elif op(node) in _PURE and _data_inputs(node) and all(value in self for value in _data_inputs(node)):
            self._computed |= dict.fromkeys(node.outputs)

    def record(self, value: ir.Value, array: np.ndarray) -> None:
        """Records that the value always equals `array`."""
        self._stored[value] = ir.Tensor(array)

    def __contains__(self, value: ir.Value | None) -> bool:
        return value in self._stored or value in self._computed

    def stored(self, value: ir.Value) -> ir.TensorProtocol | None:
        """The constant's tensor, or None if it has to be computed or is not a constant."""
        return self._stored.get(value)

    def read(self, value: ir.Value) -> np.ndarray:
        """The constant's array, in its own dtype. Raises CannotRewrite if it cannot be computed."""
        if value in self._stored:
            return read_tensor(self._stored[value])
        pending = [value]
        while pending:
            node = pending[-1].producer()
            assert node is not None
            if self._computed[pending[-1]] is not None:
                pending.pop()
            elif missing := [each for each in _data_inputs(node) if self._computed.get(each, each) is None]:
                pending += missing
            else:
                self._computed |= zip(node.outputs, self._evaluate(node), strict=False)
        result = self._computed[value]
        assert result is not None
        return result

    def exact(self, value: ir.Value) -> np.ndarray:
        """The constant in float64. If an earlier fold made it, this is its value before rounding."""
        if value in self.scaled:
            return self.product(self.scaled[value])
        return self._exact[value] if value in self._exact else self.read(value).astype(np.float64)

    def product(self, scaled: Scaled, dtype: DType = DType.FLOAT64) -> np.ndarray:
        """The weights multiplied by their factors, and rounded to `dtype`."""
        source = self._exact[scaled.source] if scaled.source in self._exact else self.read(scaled.source)
        return rounding.scaled(source, scaled.factors, dtype)

    def of_floats(self, exact: np.ndarray, dtype: DType) -> ir.Value:
        """A new constant that holds `exact` rounded to `dtype`. No `of_` method adds its constant to a graph."""
        value = self._new(lambda: dtype.round(exact), dtype.numpy, exact.shape)
        self._exact[value] = exact
        return value

    def of_scaled(self, scaled: Scaled, dtype: DType, shape: tuple[int, ...]) -> ir.Value:
        value = self._new(lambda: self.product(scaled, dtype), dtype.numpy, shape)
        self.scaled[value] = scaled
        return value

    def of_integers(self, array: np.ndarray) -> ir.Value:
        return self._new(lambda: array, array.dtype, array.shape)

    def _new(self, compute: Callable[[], np.ndarray], dtype: np.dtype, shape: tuple[int, ...]) -> ir.Value:
        value = lazy_constant(compute, dtype, shape)
        assert value.const_value is not None
        self._stored[value] = value.const_value
        return value

    def is_quantized(self, value: ir.Value) -> bool:
        """Whether the constant is computed from storage of 8 bits or less. A boolean mask does not count."""
        pending, seen = [value], {value}
        while pending:
            each = pending.pop()
            node = each.producer()
            if each in self._stored:
                kind = self._stored[each].dtype
                if kind is not ir.DataType.BOOL and kind.bitwidth <= 8:
                    return True
            elif node is not None:
                if op(node) == "DequantizeLinear":
                    return True
                pending += [source for source in _data_inputs(node) if source not in seen]
                seen.update(_data_inputs(node))
        return False

    def _evaluate(self, node: ir.Node) -> list[np.ndarray]:
        arrays = {f"in{index}": self.read(v) for index, v in enumerate(node.inputs) if v and v in _data_inputs(node)}
        if op(node) == "Identity":
            return list(arrays.values()) * len(node.outputs)
        from onnx.reference import ReferenceEvaluator  # slow to import, and most models have no use for it

        proto = ir.serde.serialize_node(node)
        proto.input[:] = [f"in{index}" if value else "" for index, value in enumerate(node.inputs)]
        proto.output[:] = [f"out{index}" for index in range(len(node.outputs))]
        version = max(self._opset, _EVALUATED_AS.get(node.op_type, 0))
        try:
            if op(node) == "CastLike":
                like = operands(node)[1]
                arrays["in1"] = self.read(like) if like in self else np.zeros((), self.dtypes[like].numpy())
            self._growth += max(0, _size_of_outputs(proto, version, arrays) - sum(a.size for a in arrays.values()))
            if self._growth > _MAX_GROWTH:
                raise ValueError(f"computed constants would pass {_MAX_GROWTH:,} elements")
            # Given a bare node, the evaluator ignores the opset.
            graph = onnx.GraphProto(node=[proto])
            with np.errstate(all="ignore"):
                results = ReferenceEvaluator(graph, opsets={"": version}).run(list(proto.output), arrays)
            return [np.asarray(result) for result, _ in zip(results, node.outputs, strict=True)]
        except Exception as error:  # the evaluator raises whatever NumPy does
            why = str(error).partition("\n")[0][:200]
            raise CannotRewrite(f"the constant that {label(node)} gives cannot be computed ({why})") from error


def lazy_constant(compute: Callable[[], np.ndarray], dtype: np.dtype, shape: tuple[int, ...]) -> ir.Value:
    """A constant that is computed each time it is read, so that it takes no memory until the model is written."""
    kind = ir.DataType.from_numpy(dtype)
    tensor = ir.LazyTensor(lambda: ir.Tensor(compute()), kind, ir.Shape(shape))
    return ir.Value(type=ir.TensorType(kind), shape=ir.Shape(shape), const_value=tensor)


def _data_inputs(node: ir.Node) -> list[ir.Value]:
    """The inputs whose numbers the node reads. CastLike reads only the dtype of its second input."""
    return operands(node)[:1] if op(node) == "CastLike" else operands(node)


def _size_of_outputs(node: onnx.NodeProto, version: int, arrays: dict[str, np.ndarray]) -> int:
    """The number of elements that the node would compute, found by shape inference before any memory is spent."""
    types = {
        name: onnx.helper.make_tensor_type_proto(ir.DataType.from_numpy(array.dtype), array.shape)
        for name, array in arrays.items()
    }
    small = {name: onnx.numpy_helper.from_array(array) for name, array in arrays.items() if array.size <= 64}
    imports = [onnx.helper.make_opsetid("", version)]
    schema = onnx.defs.get_schema(node.op_type, version)
    found = onnx.shape_inference.infer_node_outputs(schema, node, types, small, opset_imports=imports)
    shapes = [found[name].tensor_type for name in node.output]
    if not all(each.HasField("shape") and all(dim.HasField("dim_value") for dim in each.shape.dim) for each in shapes):
        raise ValueError("its size is not known beforehand")
    return sum(math.prod(dim.dim_value for dim in each.shape.dim) for each in shapes)
