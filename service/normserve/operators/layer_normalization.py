"""output = activation((input − mean) / sqrt(var + epsilon) · gamma + beta), over the axes from `axis` on"""

from typing import Any, ClassVar

from normserve.operators.base import RESIDUAL, Slot
from normserve.operators.statistical import OverLastAxes

GAMMA = Slot("gamma", "The scale, with the shape of the normalized axes. It is 1 if absent.", optional=True)
BETA = Slot("beta", "The shift, with the shape of the normalized axes. It is 0 if absent.", optional=True)


class LayerNormalization(OverLastAxes):
    """Normalizes the last axes by their own mean and variance."""

    operator = "layer_normalization"
    slots = (Slot("input", "The data to normalize, of rank 1 or more.", streamed=True), GAMMA, BETA, RESIDUAL)
    results = ("output", "sum")
    example: ClassVar[dict[str, Any]] = {"input": [[1, 2, 3], [4, 6, 11]], "gamma": [1, 1, 2], "epsilon": 1e-5}
