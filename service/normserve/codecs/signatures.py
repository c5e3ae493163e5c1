"""Recognizes a file format by its first bytes, so that an error can say what a body is and how to send it."""

import re

_ADVICE = {
    "npy": (rb"\x93NUMPY", "an npy file: send it with Content-Type: application/x-npy"),
    "safetensors": (rb".{4}\0{4}\{", "a safetensors file: send it with Content-Type: application/x-safetensors"),
    "gzip": (rb"\x1f\x8b", "gzip data: inflate it, or send it with Content-Encoding: gzip"),
    "zip": (rb"PK\x03\x04", "a zip archive, such as .npz or .pt: save the tensors as npy or safetensors"),
    "multipart": (rb"\s*--[ -~]+\r?\n", "a form: send it with Content-Type: multipart/form-data; boundary=..."),
    "utf-16": (rb"\xff\xfe|\xfe\xff|[{\[]\0[\t-~]\0|\0[{\[]\0[\t-~]", "UTF-16 text: save it as UTF-8"),
    "json": (rb"(\xef\xbb\xbf)?\s*[{\[][\t-~]", "JSON: send it with Content-Type: application/json"),
    "path": (
        rb"@?[\w./-]+\.(json|npy|safetensors)\Z",
        "a file's name: with curl, send the file as --data-binary @FILE",
    ),
}
SIGNATURE_BYTES = 256


def kind_of(start: bytes) -> str | None:
    """The name of the format that begins with the bytes `start`, or None if it is not recognized."""
    start = start[:SIGNATURE_BYTES]
    return next((kind for kind, (pattern, _) in _ADVICE.items() if re.match(pattern, start, re.DOTALL)), None)


def advice(start: bytes, expected: str) -> str:
    """Returns "; it looks like ..." to end an error message, or "" unless `start` is a known format other than
    `expected`.
    """
    return f"; it looks like {_ADVICE[kind][1]}" if (kind := kind_of(start)) and kind != expected else ""
