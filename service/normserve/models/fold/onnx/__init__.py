"""Folding in ONNX models. Everything here needs the onnx extra."""
