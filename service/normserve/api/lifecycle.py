"""Validate, configure, run and compare: the same steps for an operator and for a graph."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from normserve.api import running
from normserve.api.http.replies import JSON, Reply, json_reply
from normserve.api.http.request import Call
from normserve.api.service import Service
from normserve.api.v1.decoding import read_request, request_format
from normserve.api.v1.encoding import MULTIPART, choose_format, reserve_json, tensors_reply
from normserve.codecs import json
from normserve.engine.requests.build import build_graph, build_operator
from normserve.engine.requests.parsed import ParsedRequest
from normserve.engine.requests.schema import CompareOptions, operator_named
from normserve.errors import Invalid, NormserveError, Problem, TooLarge, Unavailable, Unsupported
from normserve.operators.base import Operator
from normserve.operators.compare import compare as compare_results
from normserve.runtime import estimates
from normserve.runtime.plan import Plan
from normserve.runtime.registry import check_name
from normserve.runtime.schedule import Schedule

Kind = type[Operator] | None
"""None stands for a graph."""
Files = Mapping[str, np.ndarray]
Reserve = Callable[[int], None]

_USUAL_EXTENT = 8
_USUAL_BYTES = 2**26
"""Past this, a stand-in could be what makes a plan too large for a device or the budget."""
_PLAN_BYTES = 3
"""For each byte of constants: a copy of its own, the stored plan that it is compared with, and that plan's tables."""


def _effort(kind: Kind) -> int:
    """A hundred bytes of a graph are a node, which is checked, rewritten and perhaps computed."""
    return 1 if kind else 8


def _draft(service: Service, kind: Kind, reserve: Reserve, body: object, files: Files) -> ParsedRequest:
    if kind:
        draft = build_operator(kind, body, service.limits, files)
    else:
        draft = build_graph(body, service.limits, service.settings.max_nodes, files)
    draft.found[:0] = check_name(draft.options.name)
    reserve(estimates.coefficient_bytes(draft.graph))
    return draft


@dataclass
class _Candidate:
    """A plan that breaks no rule, with stand-ins for its open extents."""

    plan: Plan
    usual: Schedule | None
    least_bytes: int


def _understand(
    service: Service, kind: Kind, reserve: Reserve, body: object, files: Files
) -> tuple[ParsedRequest, _Candidate | None]:
    draft = _draft(service, kind, reserve, body, files)
    if draft.problems:
        return draft, None
    graph = draft.graph
    reserve(_PLAN_BYTES * sum(array.nbytes for array in graph.constants.values()) + estimates.folding_bytes(graph))
    # A plan outlives the request's buffer.
    plan = Plan(replace(graph, constants={name: a.copy() for name, a in graph.constants.items()}), draft.options.device)
    draft.problems += plan.problems()
    if draft.problems:
        return draft, None
    usual, least = plan.sample(_USUAL_EXTENT), plan.sample(1)
    if not usual or usual.upload_bytes > _USUAL_BYTES:
        usual = least
    least = least or usual
    inputs = sum(tensor.nbytes for tensor in graph.inputs.values())
    return draft, _Candidate(plan, usual, inputs + (least.scratch_bytes + least.host_bytes if least else 0))


async def validate(kind: Kind, call: Call) -> Reply:
    service = call.service
    call.query()
    draft, found = await read_request(call, partial(_understand, service, kind, call.reservation.grow), _effort(kind))
    if not found:
        return _rejection(draft.problems)
    await service.pool.settled()
    devices = service.pool.support(found.plan, found.usual)
    try:
        service.memory.check_fits(found.least_bytes, "A run")
        service.pool.candidates(found.plan.device, found.plan, found.usual)
    except Unsupported as error:
        return _rejection(error.problems)
    except TooLarge as error:
        devices = [device | {"supported": False, "reason": error.detail} for device in devices]
    except Unavailable:
        pass  # no fault of the request's; the list of devices shows it
    outputs = {name: tensor.to_json() for name, tensor in found.plan.graph.output_descriptors.items()}
    verdict = {"valid": True, "problems": [], "outputs": outputs, "devices": devices}
    return await call.compute(lambda: json_reply(verdict | found.plan.describe_passes()), found.plan.weight)


def _rejection(problems: list[Problem]) -> Reply:
    return json_reply({"valid": False, "problems": problems, "outputs": {}, "devices": []})


async def describe(call: Call, plan: Plan, name: str, status: int = 200) -> Reply:
    headers = {"location": f"/v1/plans/{name}"} if status == 201 else None
    return await call.compute(
        lambda: json_reply(plan.describe(name) | plan.describe_passes(), status, headers), plan.weight
    )


async def _admit(service: Service, draft: ParsedRequest, found: _Candidate | None) -> Plan:
    if not found:
        raise Invalid.of(draft.problems)
    service.memory.check_fits(found.least_bytes, "A run of this plan")
    await service.pool.prepare(found.plan.device, found.plan, found.usual)
    return found.plan


async def configure(kind: Kind, call: Call) -> Reply:
    service = call.service
    call.query()
    service.registry.check_writable()
    draft, found = await read_request(call, partial(_understand, service, kind, call.reservation.grow), _effort(kind))
    plan = await _admit(service, draft, found)
    name, created = await service.registry.put(plan, draft.options.name, replace=draft.options.replace)
    return await describe(call, plan, name, 201 if created else 200)


async def declare(service: Service, folder: Path) -> None:
    """Configure each NAME.json in a folder. All are checked before any is stored."""

    def understand(file: Path) -> tuple[ParsedRequest, _Candidate | None]:
        body = json.parse(file.read_bytes(), service.limits)
        if not isinstance(body, dict):
            raise Invalid("it must hold a JSON object: a configure body with operator, or a graph")
        if body.get("name") not in (None, file.stem):
            raise Invalid("its name differs from the file's; leave name out")
        kind = None if "nodes" in body else operator_named(body.get("operator"), "operator")
        return _understand(service, kind, lambda _: None, body | {"name": file.stem}, {})

    plans, file = {}, folder
    try:
        # A ConfigMap's folder also holds hidden entries of Kubernetes's own.
        for file in sorted(f for f in folder.iterdir() if f.suffix.lower() == ".json" and not f.name.startswith(".")):
            plans[file] = await _admit(service, *await service.heavy.run(partial(understand, file)))
        for file, plan in plans.items():
            await service.registry.declare(plan, file.stem)
    except NormserveError as error:
        details = "; ".join(problem.message for problem in error.problems) or error.detail
        raise Invalid(f"{file}: {details}") from None
    except OSError as error:
        raise Invalid(f"{file}: {error.strerror}") from None


def _require_data(draft: ParsedRequest) -> None:
    problems = draft.problems + [
        Problem("missing_data", draft.fields[name], f"{draft.fields[name]} has no data, and this call needs all of it")
        for name in draft.graph.inputs
    ]
    if problems:
        raise Invalid.of(problems)


async def run_once(kind: Kind, call: Call) -> Reply:
    def understand(body: object, files: Files) -> tuple[Plan, dict[str, np.ndarray]]:
        draft = _draft(call.service, kind, call.reservation.grow, body, files)
        _require_data(draft)
        inputs = {name: draft.graph.constants[name] for name in draft.streamed}
        graph = draft.graph.opened(inputs)
        call.reservation.grow(estimates.folding_bytes(graph))
        plan = Plan(graph, draft.options.device)
        if problems := plan.problems():
            raise Invalid.of(problems)
        return plan, inputs

    options = running.run_options(call)
    plan, inputs = await read_request(call, understand, _effort(kind))
    return await run_plan(call, plan, inputs, request_format(call, MULTIPART), options)


async def run_plan(
    call: Call, plan: Plan, inputs: Mapping[str, np.ndarray], sent: str, options: running.RunOptions
) -> Reply:
    job = await running.prepare(call, plan, inputs, options)
    descriptors = job.schedule.outputs
    media_type = choose_format(call, sent, descriptors)
    if media_type == JSON:
        reserve_json(call, descriptors)
    outputs, headers = await running.run(call, job, options)
    return await tensors_reply(call, media_type, outputs, descriptors, headers)


async def compare(kind: type[Operator], call: Call) -> Reply:
    def understand(body: object, files: Files) -> ParsedRequest:
        draft = build_operator(kind, body, call.service.limits, files, CompareOptions)
        call.reservation.grow(estimates.coefficient_bytes(draft.graph))
        _require_data(draft)
        if not draft.claimed:
            slot = kind.results[0]
            raise Invalid.at(slot, "missing_data", f"{slot} needs data: your own result, which is what is graded")
        return draft

    call.query()
    draft = await read_request(call, understand)
    graph, node = draft.graph, draft.graph.nodes[0]
    size, layout = graph.constants[node.data].size, graph.sources[node.data].layout
    call.reservation.grow(3 * estimates.REFERENCE_BYTES * size)
    work = partial(compare_results, node.operator, graph.constants, layout, draft.claimed, draft.options.tolerance)
    return json_reply(await call.compute(work, size, call.service.references))
