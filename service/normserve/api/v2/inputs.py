"""Finds the inputs of an infer request: in its JSON, in the bytes that follow the JSON, or in shared memory."""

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

JSON_LENGTH_HEADER = "Inference-Header-Content-Length"


class InputBytes(NamedTuple):
    """An input's descriptor and the location of its bytes."""

    tensor: Descriptor
    place: np.ndarray | Span
    """A flat uint8 array, or a range of shared memory."""

    @property
    def copied_bytes(self) -> int:
        """How many bytes `load` must copy. This is 0 if the tensor can be used where it lies.

        Binary tensors have no padding between them, so one that follows a tensor of a narrower dtype may be unaligned.
        """
        usable = isinstance(self.place, np.ndarray) and self.place.view(self.tensor.dtype.numpy).flags.aligned
        return 0 if usable else self.place.nbytes

    def load(self, reservation: Reservation) -> np.ndarray:
        """The input as an array. It is copied into a pooled buffer if it is unaligned or in shared memory."""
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


def locate(
    inputs: list[InferInput], binary: np.ndarray, regions: Regions, limits: TensorLimits
) -> dict[str, InputBytes]:
    """Check the inputs and find their bytes. `binary` is the part of the body after the JSON, and is not copied."""
    found: dict[str, InputBytes] = {}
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
                raise Invalid(
                    f"{name} has the shared_memory_byte_size {place.nbytes:,}, but {_describe_size(given, tensor)}"
                )
        elif size is not None:
            if size != tensor.nbytes:
                raise Malformed(f"{name} has the binary_data_size {size:,}, but {_describe_size(given, tensor)}")
            place, position = binary[position : position + size], position + size
        else:
            place = raw_bytes(
                json.read_elements(name, given.data, tensor.dtype, tensor.shape, limits, null_is_nan=True)
            )
        found[given.name] = InputBytes(tensor, place)
    if position != binary.size:
        raise Malformed(
            f"The inputs' binary_data_size add up to {position:,}, but {binary.size:,} bytes follow the JSON, "
            f"whose length {JSON_LENGTH_HEADER} gives"
        )
    return found


def _describe_size(given: InferInput, tensor: Descriptor) -> str:
    return f"{given.datatype} {given.shape} needs {tensor.nbytes:,} bytes"


def locate_raw(wanted: Mapping[str, Descriptor], binary: np.ndarray) -> dict[str, InputBytes]:
    """Treat a body with no JSON as the plan's only input. Its size determines one dynamic dimension."""
    if len(wanted) != 1:
        raise Invalid(
            f"With {JSON_LENGTH_HEADER}: 0 the body is one tensor, but the plan has {len(wanted)} open inputs"
        )
    ((name, tensor),) = wanted.items()
    if OPEN in tensor.shape and (tensor.shape.count(OPEN) > 1 or not tensor.nbytes):
        raise Invalid(f"The body's size cannot determine {name}'s shape {list(tensor.shape)}; send JSON that states it")
    shape = tuple(binary.size // tensor.nbytes if extent == OPEN else extent for extent in tensor.shape)
    if math.prod(shape) * tensor.dtype.itemsize != binary.size:
        needs = f"{'a multiple of ' * (OPEN in tensor.shape)}{tensor.nbytes:,}"
        raise Malformed(f"The body has {binary.size:,} bytes, but {tensor.dtype} {list(tensor.shape)} needs {needs}")
    return {name: InputBytes(Descriptor(shape, tensor.dtype), binary)}
