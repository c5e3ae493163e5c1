"""output = activation(input / sqrt(mean of input² + epsilon) · gamma), over the axes from `axis` on"""

from typing import Any, ClassVar

from normserve.kernels import Statistic
from normserve.operators.base import RESIDUAL, Slot
from normserve.operators.layer_normalization import GAMMA
from normserve.operators.statistical import OverLastAxes


class RmsNormalization(OverLastAxes):
    """Divides the last axes by their root mean square."""

    operator = "rms_normalization"
    statistic = Statistic.MEAN_SQUARE
    slots = (Slot("input", "The data to normalize, of rank 1 or more.", streamed=True), GAMMA, RESIDUAL)
    results = ("output", "sum")
    example: ClassVar[dict[str, Any]] = {"input": [[1, 2, 3], [4, 6, 11]], "gamma": [1, 1, 2], "epsilon": 1e-5}
