"""Turns a request's fields and arrays into a plan. These functions block, and any thread may call them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from normserve.engine.context import Context
from normserve.engine.requests.build import build_graph, build_operator
from normserve.engine.requests.parsed import ParsedRequest, attach, read_tensor
from normserve.engine.requests.schema import CompareOptions, Source, parse
from normserve.engine.settings import EngineSettings
from normserve.errors import MAX_PROBLEMS, Invalid, Problem
from normserve.operators.base import Operator
from normserve.runtime import estimates
from normserve.runtime.plan import Plan
from normserve.runtime.registry import check_name
from normserve.runtime.schedule import Schedule
from normserve.tensors import UNSCALED

OperatorOrGraph = type[Operator] | None
"""The operator class that a request is for, or None if the request is for a graph."""
Arrays = Mapping[str, np.ndarray]

_TYPICAL_EXTENT = 8
_MAX_TYPICAL_BYTES = 2**26
"""The most input bytes for `Proposal.typical`. Above this, the smallest schedule is used instead.

Otherwise the example dimensions alone could make a device refuse the plan as too large.
"""


@dataclass
class Proposal:
    """A checked request to validate or configure. It has a plan only if there are no problems."""

    options: Any
    problems: list[Problem]
    plan: Plan | None = None
    typical: Schedule | None = None
    """The plan's schedule for example sizes of its dynamic dimensions. It is compiled before the first run."""
    smallest_run_bytes: int = 0
    """The memory that the smallest possible run needs."""


class Planner:
    """Builds plans from requests.

    In each method, `fields` is a request's JSON object, and `arrays` holds the tensors that were uploaded with it, by
    name.
    """

    def __init__(self, settings: EngineSettings) -> None:
        self._limits, self._max_nodes = settings.tensor_limits(), settings.max_nodes

    def _parse(self, context: Context, kind: OperatorOrGraph, fields: object, arrays: Arrays) -> ParsedRequest:
        if kind:
            parsed = build_operator(kind, fields, self._limits, arrays)
        else:
            parsed = build_graph(fields, self._limits, self._max_nodes, arrays)
        parsed.parse_problems[:0] = check_name(parsed.options.name)
        context.reserve(estimates.coefficient_bytes(parsed.graph))
        return parsed

    def propose(self, context: Context, kind: OperatorOrGraph, fields: object, arrays: Arrays) -> Proposal:
        """Checks a validate or configure request, and builds its plan if it is valid."""
        parsed = self._parse(context, kind, fields, arrays)
        if parsed.problems:
            return Proposal(parsed.options, parsed.problems)
        graph = parsed.graph
        context.reserve(estimates.configure_bytes(graph))
        # The constants are copied, because the plan outlives the request's body.
        constants = {name: array.copy() for name, array in graph.constants.items()}
        plan = Plan(replace(graph, constants=constants), parsed.options.device)
        if problems := plan.problems():
            return Proposal(parsed.options, problems)
        typical, least = plan.example_schedule(_TYPICAL_EXTENT), plan.example_schedule(1)
        if not typical or typical.upload_bytes > _MAX_TYPICAL_BYTES:
            typical = least
        least = least or typical
        smallest_run_bytes = sum(tensor.nbytes for tensor in graph.inputs.values())
        if least:
            smallest_run_bytes += least.scratch_bytes + least.host_bytes
        return Proposal(parsed.options, [], plan, typical, smallest_run_bytes)

    def plan_one_run(
        self, context: Context, kind: OperatorOrGraph, fields: object, arrays: Arrays
    ) -> tuple[Plan, Arrays]:
        """For a one-call run: returns a plan that will not be stored, and the inputs to run it on."""
        parsed = self._parse(context, kind, fields, arrays)
        _require_data(parsed)
        inputs = {name: parsed.graph.constants[name] for name in parsed.streamed}
        graph = parsed.graph.with_constants_as_inputs(inputs)
        context.reserve(estimates.folding_bytes(graph))
        plan = Plan(graph, parsed.options.device)
        if problems := plan.problems():
            raise Invalid.of(problems)
        return plan, inputs

    def parse_comparison(self, context: Context, kind: type[Operator], fields: object, arrays: Arrays) -> ParsedRequest:
        """Parses a compare request, which must have data for every input and for the caller's own result."""
        parsed = build_operator(kind, fields, self._limits, arrays, CompareOptions)
        context.reserve(estimates.coefficient_bytes(parsed.graph))
        _require_data(parsed)
        if not parsed.caller_results:
            slot = kind.results[0]
            raise Invalid.at(slot, "missing_data", f"{slot} needs data: give your own result there, to have it graded")
        return parsed

    def parse_inputs(self, plan: Plan, fields: object, arrays: Arrays) -> Arrays:
        """Reads the inputs for a run of a stored plan, when they are given as JSON fields and not as bare arrays."""
        if not isinstance(fields, dict):
            example = next(iter(plan.graph.inputs), "input")
            message = f'The body must be an object of tensors by name: {{"{example}": […]}}'
            raise Invalid.at("body", "wrong_type", message)
        for name, array in arrays.items():
            attach(fields, name, array)
        given = {name: tensor for name, tensor in fields.items() if tensor is not None}
        plan.check_names(given)
        inputs, problems = {}, []
        for name, wanted in plan.graph.inputs.items():
            try:
                found, inputs[name] = read_tensor(name, parse(Source, given[name], name), wanted, self._limits)
                if inputs[name] is None:
                    raise Invalid.at(f"{name}.data", "missing_field", f"{name}.data is required to run")
                if found.layout is not wanted.layout:
                    message = f"{name} is {found.layout}, but the plan takes {wanted.layout}; transpose it"
                    raise Invalid.at(name, "layout_mismatch", message)
                if found.quantization not in (None, bound := wanted.quantization or UNSCALED):
                    message = f"{name} has the {found.quantization}, but the plan has the {bound}; configure another"
                    raise Invalid.at(f"{name}.quantization", "quantization_mismatch", message)
            except Invalid as error:
                problems += error.problems[:MAX_PROBLEMS]
        if problems:
            raise Invalid.of(problems)
        return inputs


def _require_data(parsed: ParsedRequest) -> None:
    paths = [parsed.fields[name] for name in parsed.graph.inputs]
    missing = [Problem("missing_data", path, f"{path} has no data, and this call needs all of it") for path in paths]
    if problems := parsed.problems + missing:
        raise Invalid.of(problems)
