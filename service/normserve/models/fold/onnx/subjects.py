"""What a fold takes out of a graph: a batch norm, or a chain of Mul, Add, Sub and Div that stands for one."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from normserve.models.onnx.graph import NORM, op


class Statistics(NamedTuple):
    """Of the values that a subject reads. Like an Affine's, the arrays line up with the tensor's first axes."""

    mean: np.ndarray
    deviation: np.ndarray


STANDARD = Statistics(np.zeros(()), np.ones(()))


@dataclass(frozen=True, eq=False)
class Subject:
    name: str
    nodes: tuple[ir.Node, ...]
    """Each is the only reader of the one before it."""
    data_index: int = 0
    """Which input of the first node is the data."""
    statistics: Statistics | None = None
    """For a chain whose input is known from elsewhere."""

    @property
    def is_norm(self) -> bool:
        return op(self.nodes[0]) == NORM

    @property
    def data(self) -> ir.Value:
        value = self.nodes[0].inputs[self.data_index]
        assert value is not None
        return value

    @property
    def output(self) -> ir.Value:
        return self.nodes[-1].outputs[0]
