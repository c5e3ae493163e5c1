"""Writes the outputs of an infer request: into the reply's JSON, as bytes after the JSON, or into shared memory."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Literal

import numpy as np

from normserve.api.shared_memory import Regions, Span
from normserve.api.v2.messages import Datatype, InferOutput, InferRequest, RequestedOutput
from normserve.codecs import json
from normserve.errors import Invalid, quoted
from normserve.suggestions import suggestion
from normserve.tensors import Descriptor, DType, raw_bytes

Destination = Literal["json", "binary"] | Span
_DATATYPES = {dtype.numpy: Datatype(dtype.v2) for dtype in DType}


def destinations(request: InferRequest, outputs: Mapping[str, Descriptor], regions: Regions) -> dict[str, Destination]:
    """Map each output that the request asks for to the place where it is to be written."""
    all_binary = request.parameters and request.parameters.binary_data_output
    found: dict[str, Destination] = {}
    for wanted in request.outputs or [RequestedOutput(name=name) for name in outputs]:
        name = f"output {quoted(wanted.name)}"
        if wanted.name not in outputs:
            hint = suggestion(wanted.name, outputs) or f"; it has {', '.join(list(outputs)[:20])}"
            raise Invalid(f"The plan has no {name}{hint}")
        if wanted.name in found:
            raise Invalid(f"{name} is asked for twice")
        binary = wanted.parameters.binary_data if wanted.parameters else None
        in_reply: Destination = "binary" if (all_binary if binary is None else binary) else "json"
        found[wanted.name] = regions.span(name, wanted.parameters) or in_reply
    return found


def check_space(wanted: Mapping[str, Destination], outputs: Mapping[str, Descriptor]) -> None:
    """Check that each output in shared memory fits its place, and that no two of them overlap."""
    written = []
    for name, span in wanted.items():
        if isinstance(span, Span) and (needed := outputs[name].nbytes):
            if needed > span.nbytes:
                raise Invalid(f"output {quoted(name)} needs {needed:,} bytes, but its space has {span.nbytes:,}")
            written.append((span.region.identity, span.start, span.start + needed, name))
    for (here, _, end, one), (there, start, _, other) in pairwise(sorted(written)):
        if here == there and start < end:
            raise Invalid(f"The outputs {quoted(one)} and {quoted(other)} overlap in shared memory")


def write(
    wanted: Mapping[str, Destination], outputs: Mapping[str, np.ndarray]
) -> tuple[list[InferOutput], list[np.ndarray]]:
    """Write the outputs that go to shared memory. Return the reply's `outputs` field, and the bytes that follow it."""
    described, binary = [], []
    for name, place in wanted.items():
        array = outputs[name]
        entry: InferOutput = {"name": name, "datatype": _DATATYPES[array.dtype], "shape": array.shape}
        if isinstance(place, Span):
            place.write(raw_bytes(array))
            entry["parameters"] = {"shared_memory_region": place.region.name, "shared_memory_byte_size": array.nbytes}
        elif place == "binary":
            binary.append(raw_bytes(array))
            entry["parameters"] = {"binary_data_size": array.nbytes}
        else:
            entry["data"] = json.write_elements(array, flat=True)
        described.append(entry)
    return described, binary
