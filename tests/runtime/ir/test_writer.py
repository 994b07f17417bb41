from dataclasses import replace

import numpy as np
import pytest
from ir_text import ADDING, layer, net, parameter, read, result
from stock_openvino import core

from twinfer.runtime.boundary import Parameter, constant
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import ModelError
from twinfer.runtime.graph import Extent, Graph, Node, Port, Value
from twinfer.runtime.ir.reader import read_model
from twinfer.runtime.ir.writer import write_model
from twinfer.runtime.ops.elementwise.conversion import Convert
from twinfer.runtime.ops.samples import wide


def written(graph, folder):
    write_model(graph, folder / "model.xml")
    return read_model(folder / "model.xml"), core().read_model(folder / "model.xml")


def stored(graph):
    return graph.outputs[0].value.node.op


@pytest.mark.parametrize("dtype", DType, ids=str)
def test_constants_of_every_type_keep_their_values(dtype, tmp_path):
    value = constant("c", wide(3, 5).draw(np.random.default_rng(0), dtype), dtype)
    old_release = {"Runtime_version": "2024.6.0"}
    ours, theirs = written(Graph((), (Port("y", value),), metadata=old_release), tmp_path)
    assert stored(ours).data.tolist() == value.node.op.data.tolist()
    assert (theirs.output().element_type.get_type_name(), list(theirs.output().shape)) == (dtype.name, [3, 5])


def test_names_shapes_and_notes_reach_openvino_and_come_back(tmp_path):
    declared = Parameter(element_type=DType.f16, shape=(Extent(), Extent(0, 8), Extent(2), 3), layout="[N,C,H,W]")
    x = Value(Node('a <"layer">\n', declared))
    y = Value(Node("widen", Convert(destination_type=DType.f32), (x,), precise=True))
    outputs = (Port("first", y, ("größe",)), Port("second", y))
    graph = Graph((Port("a,b", x, ("c",)),), outputs, name="m & m", metadata={"a b": {"c": "1"}})
    ours, theirs = written(graph, tmp_path)

    assert [(port.name, port.aliases) for port in ours.inputs + ours.outputs] == [
        (port.name, port.aliases) for port in graph.inputs + graph.outputs
    ]
    assert [(node.name, node.op, node.precise) for node in ours.nodes] == [
        (node.name, node.op, node.precise) for node in graph.nodes
    ]
    assert (ours.name, ours.metadata) == (graph.name, graph.metadata)
    assert [port.names for port in theirs.inputs + theirs.outputs] == [{"a,b", "c"}, {"first", "größe"}, {"second"}]
    assert str(theirs.input().partial_shape) == "[?,..8,2..,3]"
    assert str(theirs.get_parameters()[0].layout) == "[N,C,H,W]"
    assert theirs.get_rt_info(["a b", "c"]).astype(str) == "1"


def test_equal_bytes_are_stored_once_and_halves_are_marked_as_compressed(tmp_path):
    widened = Value(Node("w", Convert(destination_type=DType.f32), (constant("h", np.zeros(32), DType.f16),)))
    _, theirs = written(Graph((), (Port("a", widened), Port("b", constant("i", np.zeros((2, 4)))))), tmp_path)
    assert (tmp_path / "model.bin").stat().st_size == 64
    assert "decompression_0" in theirs.get_results()[0].input_value(0).get_node().get_rt_info()


@pytest.mark.parametrize("opset", ["opset3", "opset6"])
def test_openvino_keeps_the_state_of_a_written_model(opset, tmp_path):
    recall = layer(1, "ReadValue", 'variable_id="sum"', inputs=1, opset=opset)
    keep = layer(3, "Assign", 'variable_id="sum"', inputs=1, outputs=0, opset=opset)
    layers = [keep, parameter(0), recall, layer(2, "Add", inputs=2), result(4)]
    _, theirs = written(read(tmp_path, net(layers, {1: [0], 2: [0, 1], 3: [2], 4: [2]})), tmp_path)
    request = core().compile_model(theirs, "CPU").create_infer_request()
    assert [request.infer([np.float32([1, 2])])[0].tolist() for _ in range(2)] == [[2, 4], [3, 6]]


def test_a_model_can_be_written_over_the_bin_that_it_is_mapped_from(tmp_path):
    graph = read(tmp_path, ADDING, b"12345678")
    again, _ = written(graph, tmp_path)
    assert [model.nodes[1].op.data.tobytes() for model in (graph, again)] == [b"12345678"] * 2


def test_a_failed_write_leaves_the_old_model_whole(tmp_path):
    class Internal(Convert):
        pass

    graph = read(tmp_path, ADDING, b"12345678")
    unwritable = Value(Node("n", Internal(destination_type=DType.f16), (graph.outputs[0].value,)))
    with pytest.raises(ModelError, match="Internal-1 is not part of the format"):
        write_model(replace(graph, outputs=(Port("y", unwritable),)), tmp_path / "model.xml")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {
        "model.xml": ADDING.encode(),
        "model.bin": b"12345678",
    }
