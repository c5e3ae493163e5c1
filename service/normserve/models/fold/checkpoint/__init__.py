"""Folding in safetensors checkpoints."""
