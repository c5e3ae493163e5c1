"""Folding batch normalization out of ONNX models and safetensors checkpoints."""

from normserve.models.fold.job import FOLD
from normserve.models.fold.options import Options
from normserve.models.fold.report import Report

__all__ = ["FOLD", "Options", "Report"]
