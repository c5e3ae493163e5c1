"""Checks a repair value by value, where the outputs moved past the bar and the old model may be the cause.

A vocoder's phase or a quantizer's step turns a rounding error into a large one, under any rewrite. And a variance that
is computed in one pass may be wrong in float32 too, where the repaired norm is right.
Until the edits are swept, each old value is still computed beside its successor, from the same inputs.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from normserve.models.float16.rewrite import Outcomes, Rewriter
from normserve.models.float16.trace import Trace, Weights
from normserve.models.norms.facts import Facts
from normserve.models.norms.find import find_norms
from normserve.models.norms.norm import SpelledNorm
from normserve.models.onnx.editor import Editor
from normserve.models.onnx.runtime import Unrunnable
from normserve.models.samples import Sample

_ROUNDING = 1e-5
"""Up to this, a difference is float32's own rounding."""
_ONE_PASS = 1e-6
"""The same for a variance in one pass, to be multiplied by (mean / deviation)²."""


def excuse(rewriter: Rewriter, outcomes: Outcomes, samples: Sequence[Sample]) -> str | None:
    """Why the outputs moved, if it was through no fault of the repair."""
    error = _largest_error(rewriter.facts, samples)
    if error <= _ROUNDING:
        return f"each rewritten value is within {error:.2g} of the old one, but this model amplifies rounding errors"
    for norm in outcomes:
        read = rewriter.readings[norm]
        if isinstance(norm, SpelledNorm) and norm.one_pass and read and error <= _ONE_PASS * read.offset**2:
            return f"the old {norm.name} loses digits there too, since it takes the variance in one pass"
    return None


def _largest_error(facts: Facts, samples: Sequence[Sample]) -> float:
    """The largest difference between a value and its successor, over the largest magnitude of that value."""
    findings = find_norms(Facts(Editor(facts.editor.model, facts.editor.names)))
    partners = facts.editor.replacements | {new: old for old, new in facts.editor.replacements.items()}

    def compare(trace: Trace, node: ir.Node) -> None:
        wide = trace.wide
        for value in node.outputs:
            if facts.is_float(value) and value in partners and (partners[value], False) in trace.names:
                one, other = wide.read(value), wide.read(partners[value])
                size = wide("Add", wide("ReduceMax", wide("Abs", one)), 1e-30)
                trace.probe(value, "ReduceMax", wide("Div", wide("Abs", wide("Sub", one, other)), size))

    trace = Trace(findings, Weights(), strict=False, after_node=compare)
    try:
        return float(np.max([error for sample in samples for error in trace.run(sample.arrays)[1].values()], initial=0))
    except Unrunnable:
        return np.inf
