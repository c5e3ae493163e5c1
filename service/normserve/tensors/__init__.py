"""Dtypes, quantization and tensor descriptors. A tensor's values are held in a plain NumPy array."""

from normserve.tensors.arrays import CACHE_LINE, address_of, aligned_bytes, as_contiguous, is_contiguous, raw_bytes
from normserve.tensors.descriptors import OPEN, Descriptor, Layout, Shape, ceil_div, extents_agree, shapes_agree, span
from normserve.tensors.dtypes import BY_NPY, BY_NUMPY, BY_SAFETENSORS, FLOATS, UNSCALED, Choice, DType, Quantization

__all__ = [
    "BY_NPY",
    "BY_NUMPY",
    "BY_SAFETENSORS",
    "CACHE_LINE",
    "FLOATS",
    "OPEN",
    "UNSCALED",
    "Choice",
    "DType",
    "Descriptor",
    "Layout",
    "Quantization",
    "Shape",
    "address_of",
    "aligned_bytes",
    "as_contiguous",
    "ceil_div",
    "extents_agree",
    "is_contiguous",
    "raw_bytes",
    "shapes_agree",
    "span",
]
