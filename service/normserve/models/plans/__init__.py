"""Turns the norms of an ONNX model, or an image preprocessor's config, into the requests that configure their plans.

`job.py` is the entrance. `extraction.py` reads a norm's weights from the graph, `operators.py` chooses the operator
that computes it, `steps.py` adds any other operator that it needs, and `check.py` compares the result with the model's
own nodes. The engine then stores the plans.
"""
