"""The graph around some layers, laid out from top to bottom."""

from collections import defaultdict, deque
from collections.abc import Collection, Sequence

from twinfer.runtime.analysis.shape_inference import infer
from twinfer.runtime.analysis.signature import shape_text
from twinfer.runtime.boundary import Constant
from twinfer.runtime.graph import Graph, Node, Value
from twinfer.runtime.triage import Fault
from twinfer.service.results.layered_layout import Point, lay_out
from twinfer.service.schemas.results import Box, Drawing, Drawings

_FAULTS_DRAWN = 12
_MOST_BOXES = 36
_REACH = 2
_WIDTH, _HEIGHT, _GAP = 208, 44, 24


def draw_faults(graph: Graph, faults: Sequence[Fault]) -> Drawings:
    if not faults:
        return Drawings(drawings=[])
    neighbourhoods = _Neighbourhoods(graph, {name for fault in faults for name in _list_outermost(fault)})
    return Drawings(drawings=[neighbourhoods.draw(_list_outermost(fault)) for fault in faults[:_FAULTS_DRAWN]])


def _list_outermost(fault: Fault) -> list[str]:
    """Return the fault's layers, or the model's own layer that has them in its body."""
    return fault.converted_layers if fault.converter else fault.inside[:1] or fault.layers


class _Neighbourhoods:
    def __init__(self, graph: Graph, blamed: Collection[str]) -> None:
        self._graph, self._blamed, self._inferred = graph, blamed, infer(graph)
        self._users: dict[Node, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for producer in _producers(node):
                self._users[producer].append(node)

    def draw(self, names: Collection[str]) -> Drawing:
        nodes = self._around([node for node in self._graph.nodes if node.name in names])
        numbers = {node: number for number, node in enumerate(n for n in self._graph.nodes if n in nodes)}
        edges = [(numbers[a], numbers[b]) for b in nodes for a in _producers(b) if a in numbers]
        layout = lay_out(len(nodes), edges, _WIDTH, _HEIGHT, _GAP)
        boxes = [self._box(node, layout.centres[numbers[node]], nodes) for node in nodes]
        return Drawing(boxes=boxes, edges=layout.routes)

    def _around(self, seeds: list[Node]) -> list[Node]:
        """Return the seeds and the layers near them, nearest first. Only the seeds' own weights are included."""
        distance = dict.fromkeys(seeds[:_MOST_BOXES], 0)
        pending = deque(distance)
        while pending and distance[node := pending.popleft()] < _REACH:
            for other in (*_producers(node), *self._users[node]):
                is_weight = isinstance(other.op, Constant)
                if other not in distance and len(distance) < _MOST_BOXES and not (is_weight and distance[node]):
                    distance[other] = distance[node] + 1
                    pending += [] if is_weight else [other]
        return list(distance)

    def _box(self, node: Node, centre: Point, shown: Collection[Node]) -> Box:
        producers = [other for other in _producers(node) if not isinstance(other.op, Constant)]
        return Box(
            name=node.name,
            op=node.op.type_name,
            output=f"{node.dtypes[0]} {shape_text(self._inferred.declared(Value(node)))}" if node.dtypes else "",
            faulty=node.name in self._blamed,
            more_before=any(other not in shown for other in producers),
            more_after=any(other not in shown for other in self._users[node]),
            x=centre[0],
            y=centre[1],
            width=_WIDTH,
            height=_HEIGHT,
        )


def _producers(node: Node) -> list[Node]:
    return list(dict.fromkeys(value.node for value in node.inputs))
