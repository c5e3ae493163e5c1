"""Functions and `out` for a client of a server. The server knows neither, so they are applied to its replies."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from normserve.client import _arrays, _fields
from normserve.client._function import Function, Tensors, like_inputs, make_function, replaced
from normserve.client._http import HttpTransport
from normserve.client._transport import Json, Outputs, PlanOrId, plan_id
from normserve.errors import Invalid, NormserveError
from normserve.tensors import Descriptor, DType, Layout


class RemoteRuns:
    def __init__(self, transport: HttpTransport) -> None:
        self._transport = transport

    def run(self, plan: PlanOrId, inputs: Any, out: Any, device: str | None, verify: bool) -> Outputs:
        given = inputs if isinstance(inputs, Mapping) else {"input": inputs}
        views = _fields.data_views(given)
        if out is None and not any(map(_arrays.is_channels_last, views.values())):
            return self._transport.run(plan, inputs, device, verify)
        described = self._describe(plan)
        if given is not inputs:
            views = {_fields.only_name(described["inputs"]): array for array in views.values()}
        out = _arrays.name_out(out, described["outputs"])
        return _deliver(self._transport.run(described, inputs, device, verify), described, views, out)

    def function(self, plan: PlanOrId, device: str | None) -> Function:
        described = self._describe(plan)
        name, digest = described["id"], described["digest"]

        def run(inputs: Tensors, out: Tensors) -> Tensors:
            views = _fields.served_views(inputs)
            try:
                outputs = self._transport.run(described, _fields.with_dtypes(views), device, False)
            except Invalid:  # The inputs may be right for our plan, and wrong only for one that has taken its name.
                if self._has_another_digest(name, digest):
                    raise replaced(name) from None
                raise
            if outputs.digest != digest:
                raise replaced(name)
            return like_inputs(_deliver(outputs, described, views, out), inputs, out)

        return make_function(described["inputs"], described["outputs"], run)

    def _describe(self, plan: PlanOrId) -> Json:
        is_whole = isinstance(plan, Mapping) and plan.keys() >= {"digest", "inputs", "outputs"}
        return dict(plan) if isinstance(plan, Mapping) and is_whole else self._transport.plan(plan_id(plan))

    def _has_another_digest(self, name: str, digest: str) -> bool:
        try:
            return self._transport.plan(name)["digest"] != digest
        except NormserveError:
            return False


def _descriptor(tensor: Json) -> Descriptor:
    return Descriptor(tuple(tensor["shape"]), DType(tensor["dtype"]), Layout(tensor["layout"]))


def _deliver(outputs: Outputs, described: Json, inputs: Mapping[str, np.ndarray], out: Tensors) -> Outputs:
    """Checks all of `out` against the reply, and only then copies the reply into it."""
    if not out and not any(map(_arrays.is_channels_last, inputs.values())):
        return outputs
    if outputs.keys() != described["outputs"].keys():
        raise replaced(described["id"])
    open_tensors = {name: _descriptor(tensor) for name, tensor in described["inputs"].items()}
    channels_last = _arrays.runs_channels_last(inputs, open_tensors)
    layouts = {name: Layout(tensor["layout"]) for name, tensor in described["outputs"].items()}
    results = {name: Descriptor.of(array, layouts[name]) for name, array in outputs.items()}
    targets = _arrays.checked_targets(out, results, channels_last, inputs)
    _arrays.mark_written(out.values())
    for name, result in results.items():
        outputs[name] = _arrays.deliver(outputs[name], targets.get(name), channels_last and result.is_planar)
    outputs.update(out)
    return outputs
