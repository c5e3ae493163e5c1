"""The example replies that the docs page shows, one for each example request.

The replies for operators and graphs are computed here with the float64 references, so they need no device or store. The
others come from recorded_replies.json. The tests compare each example with a real server's reply. If the request is a
file upload, they check the example against the reply's type instead.
"""

from collections.abc import Iterator
from fnmatch import fnmatchcase
from importlib.resources import files
from typing import Any

import orjson

from normserve import messages
from normserve.api import examples
from normserve.api.http.replies import error_body
from normserve.api.v1.about import describe_operators
from normserve.check.compare import compare
from normserve.codecs import json
from normserve.codecs.limits import TensorLimits
from normserve.engine.requests.build import build_graph, build_operator
from normserve.engine.requests.parsed import ParsedRequest
from normserve.engine.requests.schema import CompareOptions
from normserve.errors import Invalid
from normserve.graph.dot import to_dot
from normserve.graph.reference import reference_graph
from normserve.operators import OPERATORS
from normserve.operators.base import Operator
from normserve.operators.batch_normalization import BatchNormalization
from normserve.runtime.plan import Plan

Json = dict[str, Any]

_LIMITS = TensorLimits()
_DEVICE = "cpu:0"


def _parse(kind: type[Operator] | None, body: Json) -> ParsedRequest:
    return build_operator(kind, body, _LIMITS) if kind else build_graph(body, _LIMITS, len(body["nodes"]))


def _outputs(parsed: ParsedRequest) -> dict[str, messages.OutputTensor]:
    descriptors = parsed.graph.output_descriptors
    return {
        name: {**descriptors[name].to_json(), "data": json.write_elements(descriptors[name].from_real(result))}
        for name, result in reference_graph(parsed.graph, {}).items()
    }


def _lifecycle(base: str, kind: type[Operator] | None, configuration: Json, run: Json) -> Iterator[tuple[str, object]]:
    """Yield the path and the example reply of validate, configure and run."""
    plan = Plan(_parse(kind, configuration).graph, "auto")
    described, passes = plan.describe(configuration["name"]), plan.describe_passes()
    devices = [messages.Support(id=_DEVICE, supported=True, reason=None)]
    verdict: messages.Verdict = {
        "valid": True,
        "problems": [],
        "outputs": described["outputs"],
        "devices": devices,
        **passes,
    }
    yield f"{base}/validate", verdict
    yield f"{base}/configure", {**described, **passes}
    yield f"{base}/run", messages.OutputsJson(outputs=_outputs(_parse(kind, run)), device=_DEVICE)


def _comparison(kind: type[Operator]) -> messages.Comparison:
    parsed = build_operator(kind, examples.comparison(kind), _LIMITS, options=CompareOptions)
    graph, node = parsed.graph, parsed.graph.nodes[0]
    return compare(node.operator, graph.constants, graph.sources, parsed.caller_results, None)


def _missing_tensor(kind: type[Operator]) -> Json:
    """The error for the operator's example without its main tensor."""
    try:
        _parse(kind, {name: value for name, value in kind.example.items() if name != kind.slots[0].name})
    except Invalid as error:
        return orjson.loads(error_body(error, "/v1")[1])
    raise AssertionError(f"{kind.operator} runs without {kind.slots[0].name}")


class ReplyExamples:
    def __init__(self) -> None:
        self._recorded = orjson.loads(files(__package__).joinpath("recorded_replies.json").read_bytes())
        self._computed: dict[str, object] = dict(_lifecycle("/v1/graphs", None, examples.GRAPH, examples.GRAPH_RUN))
        for name, kind in OPERATORS.items():
            self._computed |= _lifecycle(f"/v1/operators/{name}", kind, examples.configuration(kind), kind.example)
            self._computed[f"/v1/operators/{name}/compare"] = _comparison(kind)
        base = f"/v1/operators/{BatchNormalization.operator}"
        plan = Plan(_parse(BatchNormalization, examples.configuration(BatchNormalization)).graph, "auto")
        self._computed |= {
            "/v1/operators": describe_operators(),
            "/v1/plans": messages.Plans(items=[plan.describe(examples.PLAN)], next=None, damaged=[]),
            "/v1/plans/{id}": self._computed[f"{base}/configure"],
            "/v1/plans/{id}/graph": to_dot(plan.optimized, examples.PLAN),
            "/v1/plans/{id}/run": self._computed[f"{base}/run"],
        }

    def find(self, path: str, status: str) -> object:
        """The example for one reply of a route, or None. The `status` of error replies is "default"."""
        if status == "default":
            return self._error(path)
        path = path.replace("/versions/{version}", "")
        if path.endswith("/check"):
            path = "/v1/operators/*/check"
        return self._computed.get(path) or self._recorded.get(f"{path} {status}")

    def _error(self, path: str) -> object:
        """An error that this route can give. The recorded ones are listed by patterns, and the first match applies."""
        match path.split("/"):
            case ["", "v1", "operators", name, step] if step not in ("cases", "check"):
                return _missing_tensor(OPERATORS[name])
        return next(error for pattern, error in self._recorded["errors"].items() if fnmatchcase(path, pattern))
