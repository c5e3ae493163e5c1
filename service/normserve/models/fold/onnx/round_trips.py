"""Removes two adjacent Casts or Transposes that undo each other.

Such a pair is left when a fold removes the batch norm between two Casts, or when a new input layout adds a Transpose.
"""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from normserve.models.onnx.constants import FLOATS
from normserve.models.onnx.editor import Editor
from normserve.models.onnx.graph import attribute, op, operand


def drop_round_trips(editor: Editor, around: Iterable[ir.Node]) -> list[ir.Node]:
    """Removes each such pair that includes one of the nodes in `around`, and returns the removed nodes."""
    dropped: list[ir.Node] = []
    for node in around:
        data = operand(node, 0)
        for first in filter(None, (node, None if data is None else data.producer())):
            source, middle = operand(first, 0), first.outputs[0]
            if source is None or middle.is_graph_output() or len(middle.uses()) != 1:
                continue
            [second] = middle.consumers()
            if first.graph is second.graph and _undoes(editor, first, second):
                alone = source.producer() is not None and len(source.uses()) == 1 and not source.is_graph_output()
                editor.drop((first, second), source, into_producer=alone)
                dropped += first, second
    return dropped


def _undoes(editor: Editor, first: ir.Node, second: ir.Node) -> bool:
    if op(first) == op(second) == "Transpose":
        order = attribute(first, "perm")
        return bool(order) and np.argsort(order).tolist() == list(attribute(second, "perm", ()))
    if op(first) == op(second) == "Cast":  # the pair changes no value only if the first Cast widens
        values = (*first.inputs, *first.outputs, *second.outputs)
        start, middle, end = (editor.constants.dtypes.get(value) if value else None for value in values)
        return start == end and start in FLOATS and middle in FLOATS and start.bitwidth < middle.bitwidth
    return False
