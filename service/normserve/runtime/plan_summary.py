"""What can be said about a plan without the values of its constants, and so from its file's header alone."""

from normserve import messages
from normserve.graph.model import Graph, Node
from normserve.interrupt_safe import cached_property
from normserve.kernels import Affine


class PlanSummary:
    def __init__(self, graph: Graph, device: str, digest: str) -> None:
        self.graph, self.device, self.digest = graph, device, digest

    @property
    def single(self) -> Node | None:
        """The plan's node, if it was configured as one operator."""
        nodes = self.graph.nodes
        return nodes[0] if nodes and nodes[0].position is None else None

    @cached_property
    def dtype_kernels(self) -> list[Affine]:
        """A kernel for each dtype of its results. A device must take these even if constants leave it no work."""
        graph = self.graph
        dtypes = {graph.descriptors[value].dtype for value in graph.outputs.values() if value not in graph.sources}
        return [Affine(dtype, 1, 1, 1, 1) for dtype in sorted(dtypes) if not dtype.is_integer]

    def describe(self, name: str) -> messages.Plan:
        graph, single = self.graph, self.single
        return {
            "id": name,
            "digest": self.digest,
            "operator": single.operator.operator if single else "graph",
            "attributes": single.operator.model_dump() if single else {},
            "inputs": {name: tensor.to_json() for name, tensor in graph.inputs.items()},
            "constants": {name: graph.sources[name].to_json() for name in graph.sources if name in graph.constants},
            "outputs": {name: tensor.to_json() for name, tensor in graph.output_descriptors.items()},
            "device": self.device,
        }
