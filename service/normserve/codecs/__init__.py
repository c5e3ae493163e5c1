"""Reads and writes tensors in the formats of request and reply bodies: JSON, npy, safetensors and multipart."""
