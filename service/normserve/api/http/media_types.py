"""The media types that the server reads and writes, and a parser for the Accept header."""

from functools import lru_cache

JSON = "application/json"
HTML = "text/html"
PROBLEM = "application/problem+json"
NPY = "application/x-npy"
SAFETENSORS = "application/x-safetensors"
MULTIPART = "multipart/form-data"
BINARY = "application/octet-stream"
ZIP = "application/zip"


@lru_cache(64)
def accept_weights(accept: str) -> dict[str, float]:
    """Map each media type in an Accept header to its `q` weight, which is 1 if it is missing or malformed."""
    weights = {}
    for item in accept.lower().split(","):
        media_type, *options = (word.strip() for word in item.split(";"))
        try:
            weights[media_type] = next((float(option[2:]) for option in options if option.startswith("q=")), 1.0)
        except ValueError:
            weights[media_type] = 1.0
    return weights
