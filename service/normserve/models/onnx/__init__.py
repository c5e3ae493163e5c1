"""Reads, edits, runs, compares and writes ONNX models, for fold, inspect and repair. All of it needs the onnx extra."""
