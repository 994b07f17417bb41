"""The graph around some layers, laid out from top to bottom."""

from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from itertools import pairwise
from types import SimpleNamespace

from grandalf import graphs, layouts

from twinfer.runtime.analysis.shape_inference import infer
from twinfer.runtime.analysis.signature import shape_text
from twinfer.runtime.boundary import Constant
from twinfer.runtime.graph import Graph, Node, Value
from twinfer.runtime.triage import Fault
from twinfer.service.schemas.results import Box, Drawing, Drawings

_FAULTS_DRAWN = 12
_MOST_BOXES = 36
_REACH = 2
_WIDTH, _HEIGHT, _GAP = 208, 44, 24


def draw_faults(graph: Graph, faults: Sequence[Fault]) -> Drawings:
    artist = _Artist(graph, {name for fault in faults for name in fault.layers}) if faults else None
    return Drawings(drawings=[artist.draw(fault.layers) for fault in faults[:_FAULTS_DRAWN]] if artist else [])


class _Artist:
    def __init__(self, graph: Graph, blamed: Collection[str]) -> None:
        self._graph, self._blamed, self._inferred = graph, blamed, infer(graph)
        self._users: dict[Node, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for producer in _producers(node):
                self._users[producer].append(node)

    def draw(self, names: Collection[str]) -> Drawing:
        nodes = self._around([node for node in self._graph.nodes if node.name in names])
        vertices = {node: graphs.Vertex(node) for node in nodes}
        edges = [graphs.Edge(vertices[a], vertices[b]) for b in nodes for a in _producers(b) if a in vertices]
        for vertex in vertices.values():
            vertex.view = layouts.VertexViewer(_WIDTH, _HEIGHT)
        for edge in edges:
            edge.view = _Path()
        left = 0.0
        for component in graphs.Graph(list(vertices.values()), edges).C:
            left = _lay_out(component, left) + _GAP
        boxes = [self._box(node, vertex.view, nodes) for node, vertex in vertices.items()]
        return Drawing(boxes=boxes, edges=[edge.view.points for edge in edges])

    def _around(self, seeds: list[Node]) -> list[Node]:
        """Nearest first. Weights are shown only for the seeds themselves."""
        distance = dict.fromkeys(seeds[:_MOST_BOXES], 0)
        pending = deque(distance)
        while pending and distance[node := pending.popleft()] < _REACH:
            for other in (*_producers(node), *self._users[node]):
                is_weight = isinstance(other.op, Constant)
                if other not in distance and len(distance) < _MOST_BOXES and not (is_weight and distance[node]):
                    distance[other] = distance[node] + 1
                    pending += [] if is_weight else [other]
        return list(distance)

    def _box(self, node: Node, view: SimpleNamespace, shown: Collection[Node]) -> Box:
        producers = [other for other in _producers(node) if not isinstance(other.op, Constant)]
        return Box(
            name=node.name,
            op=node.op.type_name,
            output=f"{node.dtypes[0]} {shape_text(self._inferred.declared(Value(node)))}" if node.dtypes else "",
            faulty=node.name in self._blamed,
            more_before=any(other not in shown for other in producers),
            more_after=any(other not in shown for other in self._users[node]),
            x=view.xy[0],
            y=view.xy[1],
            width=_WIDTH,
            height=_HEIGHT,
        )


class _Path:
    """What grandalf gives an edge's route to."""

    def setpath(self, points: list[tuple[float, float]]) -> None:
        self.points = points


def _lay_out(component: graphs.graph_core, left: float) -> float:
    """Places it to the right of `left`, and returns its own right side."""
    layout = layouts.SugiyamaLayout(component)
    layout.xspace, layout.yspace = _GAP, 1.5 * _GAP
    layout.init_all(optimize=True)
    layout.draw()
    for row in layout.layers:  # grandalf now and then puts two boxes in one place
        for a, b in pairwise(vertex.view for vertex in row):
            b.xy = (max(b.xy[0], a.xy[0] + (a.w + b.w) / 2 + _GAP), b.xy[1])
    views = [vertex.view for layer in layout.layers for vertex in layer]  # with the bends of long edges
    shift = left - min(view.xy[0] - view.w / 2 for view in views)
    for view in views:
        view.xy = (view.xy[0] + shift, view.xy[1])
    layout.draw_edges()
    return float(max(view.xy[0] + view.w / 2 for view in views))


def _producers(node: Node) -> list[Node]:
    return list(dict.fromkeys(value.node for value in node.inputs))
