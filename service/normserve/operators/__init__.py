"""The definitions of the operators. `OPERATORS` lists them by the names that routes and graphs use."""

from normserve.operators.activation import ActivationLayer
from normserve.operators.base import Operator
from normserve.operators.batch_normalization import BatchNormalization
from normserve.operators.fuse_batch_normalization import FuseBatchNormalization
from normserve.operators.group_normalization import GroupNormalization
from normserve.operators.image_normalization import ImageNormalization
from normserve.operators.instance_normalization import InstanceNormalization
from normserve.operators.l2_normalization import L2Normalization
from normserve.operators.layer_normalization import LayerNormalization
from normserve.operators.local_response_normalization import LocalResponseNormalization
from normserve.operators.rms_normalization import RmsNormalization

_ALL: tuple[type[Operator], ...] = (
    BatchNormalization,
    FuseBatchNormalization,
    LocalResponseNormalization,
    ActivationLayer,
    InstanceNormalization,
    GroupNormalization,
    LayerNormalization,
    RmsNormalization,
    L2Normalization,
    ImageNormalization,
)
OPERATORS = {kind.operator: kind for kind in _ALL}
