"""Finds the norms of an ONNX model that go wrong in float16 arithmetic, and repairs them."""

from normserve.models.float16.job import INSPECT, REPAIR

__all__ = ["INSPECT", "REPAIR"]
