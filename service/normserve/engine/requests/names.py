"""Checks and resolves the names in a graph request. Inputs, constants and nodes share one namespace."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from normserve.engine.requests.schema import GraphRequest
from normserve.errors import MAX_PROBLEMS, Problem, quoted
from normserve.suggestions import MAX_SUGGESTIONS, suggestion

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._/-]{0,255}")
_NAME_RULE = "start with a letter or digit, and use at most 256 of those and ._/-"


def result_names(node: str, results: Iterable[str]) -> dict[str, str]:
    """The value name of each of a node's outputs: the node's own name for `output`, and `node:slot` for the others."""
    return {slot: node if slot == "output" else f"{node}:{slot}" for slot in results}


def check_names(request: GraphRequest, nodes: Sequence[str]) -> Iterator[Problem]:
    named = [
        *((name, f"inputs.{name[:128]}") for name in request.inputs),
        *((name, f"constants.{name[:128]}") for name in request.constants),
        *((name, f"nodes[{position}].name") for position, name in enumerate(nodes)),
    ]
    first: dict[str, str] = {}
    for name, path in named:
        if not _NAME.fullmatch(name):
            message = f"{quoted(name)} is not a valid name: {_NAME_RULE}"
            yield Problem("bad_name", path, message)
        elif first.setdefault(name, path) != path:
            yield Problem("doubled_name", path, f"{quoted(name)} is already the name of {first[name]}; rename one")
    if not request.outputs:
        yield Problem("no_outputs", "outputs", "outputs is empty; name the values to return")
    for name, count in Counter(request.outputs).items():
        if count > 1:
            yield Problem("doubled_name", "outputs", f"outputs lists {quoted(name)} {count} times")


class Namespace:
    def __init__(self, sources: Iterable[str], nodes: Mapping[str, Sequence[str]], problems: list[Problem]) -> None:
        """`nodes` gives each node's output slots. Unknown names are reported to `problems`."""
        self._nodes, self._problems = nodes, problems
        self._values = {name: name for name in sources}
        for node, results in nodes.items():
            for slot, value in result_names(node, results).items():
                self._values[value] = self._values[f"{node}:{slot}"] = value
        self.used: set[str] = set()

    def resolve(self, name: str, path: str, reader: str) -> str:
        """Returns the value that `name` refers to. For an unknown name it adds a problem, and returns ""."""
        self.used.add(name)
        if name not in self._values and len(self._problems) < MAX_PROBLEMS:
            if name in self._nodes:
                several = result_names(name, self._nodes[name]).values()
                hint = f"; it has several outputs, so write {' or '.join(several)}"
            elif name.endswith(":sum") and name.removesuffix(":sum") in self._nodes:
                hint = "; only a node with a residual has a sum"
            else:
                hint = suggestion(name, self._values) if len(self._problems) < MAX_SUGGESTIONS else ""
            message = f"{reader} is {quoted(name)}, which is not an input, a constant or a node's output{hint}"
            self._problems.append(Problem("unknown_name", path, message))
        return self._values.get(name, "")
