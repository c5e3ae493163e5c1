"""Checks each norm's plan against ONNX Runtime, which runs the nodes that the plan stands for on the same numbers."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from normserve import messages
from normserve.errors import NormserveError, TooLarge
from normserve.models.accuracy import default_tolerance, relative_error
from normserve.models.norms.facts import GraphFacts
from normserve.models.norms.find import Findings, find_norms
from normserve.models.norms.norm import Norm
from normserve.models.onnx.comparator import RunInputs, run_original
from normserve.models.onnx.constants import FLOATS
from normserve.models.onnx.editor import open_editor
from normserve.models.onnx.file import ModelFile
from normserve.models.onnx.graph import op, operands
from normserve.models.onnx.inputs import inferred_input_types, input_types
from normserve.models.onnx.runtime import OrtRunner, Unrunnable
from normserve.models.onnx.subgraph import NodeSnapshot, Subgraph
from normserve.models.plans.extraction import Extents, NoPlan, NormReader, NormReading
from normserve.models.plans.steps import Step, reference, request_of, steps_of
from normserve.models.refusals import CannotRewrite
from normserve.models.workspace import Workspace
from normserve.pipeline.options import option
from normserve.tensors import OPEN, DType

Checked = tuple[str, dict[str, Any], dict[str, str]]
"""A norm's name, its configure request, and the model's names for the request's inputs and outputs."""

_MAX_WEIGHT_BYTES = 2**28
"""The limit on the weights of all plans together. In a small file, many norms can share one large constant."""
_SMALL_TRIAL = 2**18
"""A norm whose input has more elements than this is first checked on a smaller input."""
_MAX_TRIAL = 2**25
"""The most elements that a check may give to ONNX Runtime in one input."""


def checked_norms(
    workspace: Workspace, samples: Sequence[Path]
) -> tuple[list[Checked], list[messages.SkippedNorm], list[Path]]:
    """The norms that get a plan, those that do not, and the files of the model's external data."""
    file = ModelFile.read(workspace)
    findings = find_norms(GraphFacts(open_editor(file, freeze=True)))
    checker, checked, skipped, nbytes = _Checker(file, findings, samples), [], list[messages.SkippedNorm](), 0
    for done, norm in enumerate(findings.norms):
        workspace.progress("Checking norms", done, len(findings.norms))
        try:
            reading, steps = checker.best_reading(norm)
        except NoPlan as reason:
            skipped.append({"norm": norm.name, "reason": str(reason)})
            continue
        nbytes += sum(weights.nbytes for weights in _weights(steps))
        if nbytes > _MAX_WEIGHT_BYTES:
            raise TooLarge(f"the weights of the model's norms pass the limit of {_MAX_WEIGHT_BYTES >> 20} MiB")
        request = request_of(steps)
        tensors = {"input": reading.input, "residual": reading.residual, "output": reading.output}
        tensors["output:sum" if "nodes" in request else "sum"] = reading.sum_output
        names = {slot: value.name for slot, value in tensors.items() if value is not None and value.name}
        checked.append((norm.name, request, names))
    tensors_on_disk = (value.const_value for value in findings.facts.editor.model.graph.initializers.values())
    return checked, skipped, [*{Path(each.path) for each in tensors_on_disk if isinstance(each, ir.ExternalTensor)}]


class _Float32Subgraph(Subgraph):
    """Computes in float32, so that a float16 model's rounding cannot hide a wrong epsilon or weight."""

    def add_node(self, node: NodeSnapshot) -> None:
        if node.op_type == "Cast" and node.attribute("to") in FLOATS:
            node = replace(node, attributes=(ir.AttrInt64("to", ir.DataType.FLOAT),))
        super().add_node(node)

    def add_constant(self, name: str, array: np.ndarray) -> None:
        is_float = ir.DataType.from_numpy(array.dtype) in FLOATS
        super().add_constant(name, array.astype(np.float32) if is_float else array)

    def add_input(self, name: str, dtype: ir.DataType) -> None:
        super().add_input(name, ir.DataType.FLOAT if dtype in FLOATS else dtype)


class _Checker:
    def __init__(self, file: ModelFile, findings: Findings, samples: Sequence[Path]) -> None:
        self._file, self._norms, self._facts, self._samples = file, findings.norms, findings.facts, samples
        self._reader = NormReader(self._facts, self._shape)
        self._order = {node: at for at, node in enumerate(self._facts.editor.model.graph.all_nodes())}

    def best_reading(self, norm: Norm) -> tuple[NormReading, list[Step]]:
        """Tries each interpretation of the norm's nodes, and returns the first that agrees with ONNX Runtime.

        The steps are the operators that compute it. If no interpretation agrees, this raises NoPlan.
        """
        failures: list[Exception] = []
        try:
            for reading in self._reader.readings(norm):
                try:
                    dtypes = self._dtype(reading.input), self._dtype(reading.output)
                    steps = steps_of(reading, self._shape(reading.input), *dtypes)
                    self._check(reading, steps)
                    return reading, steps
                except NoPlan as failure:
                    failures.append(failure)
        except (NoPlan, CannotRewrite) as failure:
            failures.append(failure)
        except (ValueError, IndexError, ZeroDivisionError, NormserveError):  # The finder also accepts invalid models.
            failures.append(NoPlan("its weights or attributes do not fit its input"))
        raise NoPlan(str(failures[0]))

    def _dtype(self, value: ir.Value) -> DType:
        if (dtype := self._facts.dtypes.get(value)) not in FLOATS:
            raise NoPlan("its tensors are not known to be floats")
        return FLOATS[dtype]

    def _shape(self, value: ir.Value) -> Extents:
        if (shape := self._facts.shape(value)) is not None:
            return tuple(extent if isinstance(extent, int) and extent > 0 else OPEN for extent in shape)
        return (OPEN,) * self._observed(value, "the rank of its input").ndim

    def _observed(self, value: ir.Value, what: str) -> np.ndarray:
        if value.name not in self._model_run:
            raise NoPlan(f"{what} is known only at run time, and the model could not be run; give a {option('sample')}")
        return self._model_run[value.name]

    @cached_property
    def _model_run(self) -> dict[str | None, np.ndarray]:
        """Tensors by name from one run of the whole model, which is made only if shape inference leaves a gap.

        They are each norm's input, the tensor before a Reshape or after a Transpose of it, and every Shape's output.
        """
        editor, facts = self._facts.editor, self._facts
        values = {norm.input for norm in self._norms}
        values |= {operands(node)[0] for each in values if op(node := each.producer()) == "Reshape" and node}
        values |= {node.outputs[0] for each in values for node in each.consumers() if op(node) == "Transpose"}
        values |= {node.outputs[0] for node in editor.model.graph if op(node) == "Shape"}
        known = {name for node in self._file.proto.graph.node for name in node.output}
        known |= {info.name for info in self._file.proto.graph.input}
        names = sorted(str(value.name) for value in values if value.name in known and value not in facts.constants)
        types = input_types(editor.model) if self._samples else inferred_input_types(editor)
        with suppress(Unrunnable):
            runner = OrtRunner(self._file.runnable(), values=names)
            outputs = run_original(runner, RunInputs(types, self._samples[:1])).outputs[0]
            return {name: arrays[0] for name, arrays in outputs.items() if arrays}
        return {}

    def _nodes_of(self, reading: NormReading) -> list[ir.Node]:
        """The nodes that compute the output from the input, with the arithmetic on shapes that they need."""
        pending, nodes = [reading.output], set()
        while pending:
            value = pending.pop()
            node = value.producer()
            if value in (reading.input, reading.residual) or value in self._facts.constants or node in nodes:
                continue
            if node is None:
                raise NoPlan("its nodes also read tensors other than its input")
            reads_other_shape = op(node) == "Shape" and not self._follows(operands(node)[0], reading.input)
            if not reads_other_shape:
                nodes.add(node)
                pending += operands(node)
        return sorted(nodes, key=self._order.__getitem__)

    def _follows(self, value: ir.Value, source: ir.Value) -> bool:
        """Whether `value` is `source`, or is computed after it."""
        node, start = value.producer(), source.producer()
        return value is source or (node is not None and (start is None or self._order[node] > self._order[start]))

    def _check(self, reading: NormReading, steps: list[Step]) -> None:
        subgraph = _Float32Subgraph(self._facts.editor, [NodeSnapshot.of(node) for node in self._nodes_of(reading)])
        data = [value for value in (reading.input, reading.residual) if value is not None]
        shapes = {
            subgraph.name(value): self._observed(value, "a shape that it uses")
            for value in subgraph.inputs
            if value not in data
        }
        failure = "its input is too large for it to be checked"
        try:
            runner = OrtRunner(subgraph.model([subgraph.name(reading.output)]), threads=1)
        except Unrunnable as reason:
            raise NoPlan(f"it could not be checked. {reason}") from None
        for shape in self._trial_shapes(reading, steps, observed=bool(shapes)):
            errors = []
            try:
                for arrays in _trial_inputs(shape, len(data), max(step.get("epsilon", 0) for step in steps) or 1):
                    feed = shapes | {subgraph.name(value): array for value, array in zip(data, arrays, strict=True)}
                    ((expected,),) = runner.run(feed).values()
                    errors.append(relative_error(expected, reference(steps, *arrays)))
            except Unrunnable as reason:
                failure = f"it could not be checked. {reason}"
                continue
            if (worst := max(math.inf if error is None else error for error in errors)) <= default_tolerance(False):
                return
            failure = f"the plan that was read from it differs from the model's own nodes by {worst:.2g}"
        raise NoPlan(failure)

    def _trial_shapes(self, reading: NormReading, steps: list[Step], *, observed: bool) -> Iterator[Extents]:
        """Shapes to check the plan at, from the cheapest on. The model's nodes may accept only some of them.

        `observed` means that the norm's nodes also read the shape of another tensor, which was recorded in a run of the
        whole model. The norm's input must then have the shape that it had in that run.
        """
        planned, groups = steps[0]["input"]["shape"], steps[0].get("groups", 1)
        stated = [max(pair) for pair in zip(planned, self._shape(reading.input), strict=True)]
        shape = tuple((axis + 2) * (groups if axis == 1 else 1) if n == OPEN else n for axis, n in enumerate(stated))
        of_weights = {extent for weights in _weights(steps) for extent in weights.shape}
        small = tuple(n if n in of_weights else min(n, axis + 2) for axis, n in enumerate(shape))
        if not observed and math.prod(small) < _SMALL_TRIAL < math.prod(shape) and (of_weights or groups == 1):
            yield small
        if not observed and math.prod(shape) <= _MAX_TRIAL:
            yield shape
        if (seen := self._model_run.get(reading.input.name)) is not None and 0 < seen.size <= _MAX_TRIAL:
            yield seen.shape


def _weights(steps: list[Step]) -> list[np.ndarray]:
    return [value for step in steps for value in step.values() if isinstance(value, np.ndarray)]


def _trial_inputs(shape: Extents, count: int, epsilon: float) -> Iterator[list[np.ndarray]]:
    """Values of an ordinary size, and values so small that epsilon decides the result. Their mean is not zero."""
    random = np.random.default_rng(0)
    for size in (3, math.sqrt(epsilon)):
        yield [(random.standard_normal(shape, np.float32) + 0.5) * np.float32(size) for _ in range(count)]
