"""Finds the normalizations of an ONNX model by what their nodes compute, and spells them out again."""
