"""An infer request's tensors: in its JSON, in the bytes that follow it, or in shared memory."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from normserve.api.shared_memory import Regions, Span
from normserve.api.v2.messages import InferInput
from normserve.codecs import json
from normserve.codecs.limits import TensorLimits
from normserve.errors import Invalid, Malformed, quoted
from normserve.runtime.memory import Reservation
from normserve.tensors import OPEN, Descriptor, DType, raw_bytes

HEADER = "Inference-Header-Content-Length"


class Located(NamedTuple):
    tensor: Descriptor
    place: np.ndarray | Span
    """Its bytes."""

    @property
    def copied_bytes(self) -> int:
        """Binary tensors are unpadded, so one that follows a narrower one may be unaligned."""
        usable = isinstance(self.place, np.ndarray) and self.place.view(self.tensor.dtype.numpy).flags.aligned
        return 0 if usable else self.place.nbytes

    def load(self, reservation: Reservation) -> np.ndarray:
        place = self.place
        if isinstance(place, Span) or self.copied_bytes:
            reservation.grow(place.nbytes, leased=True)
            buffer = reservation.memory.lease(place.nbytes)
            if isinstance(place, Span):
                place.read_into(buffer)
            else:
                buffer[:] = place
            place = buffer
        return place.view(self.tensor.dtype.numpy).reshape(self.tensor.shape)


def locate(inputs: list[InferInput], binary: np.ndarray, regions: Regions, limits: TensorLimits) -> dict[str, Located]:
    """`binary` is what follows the JSON. None of it is copied here."""
    found: dict[str, Located] = {}
    position = 0
    for given in inputs:
        name, tensor = f"input {quoted(given.name)}", Descriptor(tuple(given.shape), DType(given.datatype))
        if given.name in found:
            raise Invalid(f"{name} is given twice")
        limits.check_shape(name, tensor.shape)
        size = given.parameters.binary_data_size if given.parameters else None
        place: np.ndarray | Span | None = regions.span(name, given.parameters)
        if (ways := (given.data is not None) + (size is not None) + (place is not None)) != 1:
            raise Invalid(f"{name} needs one of data, binary_data_size and shared_memory_region, but has {ways}")
        if place is not None:
            if place.nbytes != tensor.nbytes:
                raise Invalid(f"{name} has the shared_memory_byte_size {place.nbytes:,}, but {_needs(given, tensor)}")
        elif size is not None:
            if size != tensor.nbytes:
                raise Malformed(f"{name} has the binary_data_size {size:,}, but {_needs(given, tensor)}")
            place, position = binary[position : position + size], position + size
        else:
            place = raw_bytes(
                json.read_elements(name, given.data, tensor.dtype, tensor.shape, limits, null_is_nan=True)
            )
        found[given.name] = Located(tensor, place)
    if position != binary.size:
        raise Malformed(
            f"The inputs' binary_data_size add up to {position:,}, but {binary.size:,} bytes follow the JSON, "
            f"whose length {HEADER} gives"
        )
    return found


def _needs(given: InferInput, tensor: Descriptor) -> str:
    return f"{given.datatype} {given.shape} needs {tensor.nbytes:,} bytes"


def locate_raw(wanted: Mapping[str, Descriptor], binary: np.ndarray) -> dict[str, Located]:
    """A body with no JSON is the only input, and its size settles an open extent."""
    if len(wanted) != 1:
        raise Invalid(f"With {HEADER}: 0 the body is one tensor, but the plan has {len(wanted)} open")
    ((name, tensor),) = wanted.items()
    if OPEN in tensor.shape and (tensor.shape.count(OPEN) > 1 or not tensor.nbytes):
        raise Invalid(f"The body's size cannot settle {name}'s shape {list(tensor.shape)}; send JSON that states it")
    shape = tuple(binary.size // tensor.nbytes if extent == OPEN else extent for extent in tensor.shape)
    if math.prod(shape) * tensor.dtype.itemsize != binary.size:
        needs = f"{'a multiple of ' * (OPEN in tensor.shape)}{tensor.nbytes:,}"
        raise Malformed(f"The body has {binary.size:,} bytes, but {tensor.dtype} {list(tensor.shape)} needs {needs}")
    return {name: Located(Descriptor(shape, tensor.dtype), binary)}
