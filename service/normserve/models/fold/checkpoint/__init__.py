"""Folds batch norms in safetensors checkpoints.

A checkpoint has weights but no graph, so each batch norm must first be paired with the layer before it. The user gives
the pairs, or architectures.py recognizes them. pairs.py folds one pair, and folding.py runs the whole job.
"""
