"""Finds the normalizations of an ONNX model by what their nodes compute, and writes them out as plain nodes.

Start at find.py. A norm is either one operator (operators.py) or "spelled out" in arithmetic nodes (spelled.py). A
"row" is the set of elements that share one mean and one variance, such as one token in a layer norm.
"""
