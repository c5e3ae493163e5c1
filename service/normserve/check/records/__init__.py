"""One record for each operator, which holds all that `check` and `compare` know about it. `base.py` lists the fields.

No other module in `check` depends on which operator it is testing.
"""

from normserve.check.records.activation import ActivationRecord
from normserve.check.records.base import OperatorRecord
from normserve.check.records.batch import BatchRecord, FuseRecord
from normserve.check.records.image import ImageRecord
from normserve.check.records.local_response import LocalResponseRecord
from normserve.check.records.statistical import GroupRecord, InstanceRecord, L2Record, MatrixRecord
from normserve.operators.base import Operator

RECORDS: dict[str, type[OperatorRecord]] = {
    "batch_normalization": BatchRecord,
    "fuse_batch_normalization": FuseRecord,
    "local_response_normalization": LocalResponseRecord,
    "activation": ActivationRecord,
    "instance_normalization": InstanceRecord,
    "group_normalization": GroupRecord,
    "layer_normalization": MatrixRecord,
    "rms_normalization": MatrixRecord,
    "l2_normalization": L2Record,
    "image_normalization": ImageRecord,
}


def record_for(operator: Operator) -> OperatorRecord:
    return RECORDS[operator.operator](operator)
