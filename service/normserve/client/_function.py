"""A plan as a function: how its arguments and its results are named, whichever transport runs it."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, Protocol

from normserve.client import _arrays
from normserve.errors import Conflict, Invalid

NOT_GIVEN: Any = object()

Tensors = Mapping[str, Any]
RunByName = Callable[[Tensors, Tensors], Tensors]
"""Runs a plan on (inputs, out), and returns all its outputs. An output that `out` has is that very array."""


class Function(Protocol):
    """What `Client.function` returns."""

    def __call__(self, tensor: Any = ..., /, *, out: Any = None, **tensors: Any) -> Any: ...


def replaced(name: str) -> Conflict:
    return Conflict(f"The plan {name!r} has been replaced by another; make a new function to run that one")


def make_function(
    inputs: Collection[str],
    outputs: Collection[str],
    run: RunByName,
    shortcut: Callable[[Any, Any], Any] = lambda tensor, out: None,
) -> Function:
    """Makes the callable for a plan with these names of inputs and outputs.

    A call with no tensor by name first tries `shortcut(tensor, out)`. If that returns None, the call goes to `run`.
    """
    only_input = next(iter(inputs), "")
    only_output = next(iter(outputs)) if len(outputs) == 1 else None

    def function(tensor: Any = NOT_GIVEN, /, *, out: Any = None, **tensors: Any) -> Any:
        if not tensors:
            result = shortcut(tensor, out)
        elif tensor is NOT_GIVEN and len(tensors) == 1 and only_input in tensors:
            result = shortcut(tensors[only_input], out)
        else:
            result = None
        if result is None:
            named_out = {} if out is None else _arrays.name_out(out, outputs)
            results = run(_name_inputs(tensor, tensors, inputs), named_out)
            if out is not None and len(named_out) == len(outputs):
                return out
            return results[only_output] if only_output else results
        return result

    return function


def _name_inputs(tensor: Any, tensors: Tensors, inputs: Collection[str]) -> Tensors:
    """The argument by position is the one open tensor that is not given by name, or else a dict of tensors."""
    if tensor is NOT_GIVEN:
        return tensors
    if isinstance(tensor, dict):
        if tensor.keys().isdisjoint(tensors):
            return {**tensor, **tensors}
    elif len(tensors) + 1 == len(inputs):
        for name in inputs:
            if name not in tensors:  # If there are several, then a name is misspelled, and the run will say so.
                return {name: tensor, **tensors}
    message = f"The plan's open tensors are {list(inputs)}; pass each once, and at most one of them by position"
    raise Invalid.at("inputs", "wrong_type", message)


def like_inputs(results: Tensors, inputs: Tensors, out: Tensors) -> Tensors:
    """A function's results: PyTorch tensors if any input is one, and otherwise NumPy arrays."""
    if not any(map(_arrays.is_torch, inputs.values())):
        return dict(results)
    return {name: out[name] if name in out else _arrays.to_torch(array) for name, array in results.items()}
