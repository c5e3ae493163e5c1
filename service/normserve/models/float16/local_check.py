"""Checks a repair value by value, for a model that turns a rounding error into a large one.

A vocoder's phase or a quantizer's step does that, and no rewrite could keep such a model's outputs within the bar.
Until the edits are swept, each old value is still computed beside its successor, from the same inputs.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from normserve.models.float16.edits import Edits
from normserve.models.float16.trace import Trace, Weights
from normserve.models.norms.facts import Facts
from normserve.models.norms.find import find_norms
from normserve.models.onnx.editor import Editor
from normserve.models.onnx.runtime import Unrunnable
from normserve.models.samples import Sample

ROUNDING = 1e-5
"""Up to this, a difference is float32's own rounding."""


def largest_local_error(edits: Edits, samples: Sequence[Sample]) -> float:
    """The largest difference between a value and its successor, over the largest magnitude of that value."""
    findings = find_norms(Facts(Editor(edits.model, edits.names)))
    partners = edits.successors | {new: old for old, new in edits.successors.items()}

    def compare(trace: Trace, node: ir.Node) -> None:
        wide = trace.wide
        for value in node.outputs:
            if edits.facts.is_float(value) and value in partners and (partners[value], False) in trace.names:
                one, other = wide.read(value), wide.read(partners[value])
                size = wide("Add", wide("ReduceMax", wide("Abs", one)), 1e-30)
                trace.probe(value, "ReduceMax", wide("Div", wide("Abs", wide("Sub", one, other)), size))

    trace = Trace(findings, Weights(), strict=False, after_node=compare)
    try:
        return float(np.max([error for sample in samples for error in trace.run(sample.arrays)[1].values()], initial=0))
    except Unrunnable:
        return np.inf
