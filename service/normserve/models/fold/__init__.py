"""Folding batch normalization out of ONNX models and safetensors checkpoints."""

from normserve.models.fold.job import FOLD
from normserve.models.fold.options import FoldOptions
from normserve.models.fold.report import FoldReport

__all__ = ["FOLD", "FoldOptions", "FoldReport"]
