"""What the reader makes of files that are valid, however they are spelled."""

import numpy as np
import pytest
from ir_text import ADDING, const, layer, net, parameter, read, result
from running import device, run

from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Extent
from twinfer.runtime.ir.mapping import is_mapped
from twinfer.runtime.ir.reader import read_model

WEIGHTS = np.array([1.5, -2], "<f4").tobytes()


def output(graph, *inputs):
    return run("REF", graph, [np.array(x, np.float32) for x in inputs]).outputs[0].tolist()


def names(ports):
    return [(port.name, *port.aliases) for port in ports]


def declaring(encoding):
    return ADDING.replace("?>", f' encoding="{encoding}"?>', 1)


FORMS = {
    "BOM and CRLF": ADDING.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": declaring("UTF-16").encode("utf-16"),
    "UTF-16 that says UTF-8": declaring("UTF-8").encode("utf-16"),
    "UTF-16 without a mark": ADDING.encode("utf-16-be"),
    "UTF-8 that says UTF-16": declaring("UTF-16").encode(),
    "UTF-32": ADDING.encode("utf-32"),
    "Latin-1": declaring("ISO-8859-1").encode("latin-1"),
    "blank lines around": f"\n\n {ADDING}\n\0".encode(),
    "comments": ADDING.replace("<layers>", "<!-- <layer> --><layers>").encode(),
    "other letter case": ADDING.replace('"Add"', '"ADD"').replace('"f32"', '"F32"').encode(),
    "whole numbers as floats": ADDING.replace('size="8"', 'size="8.0"').encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_way_of_saving_a_file_gives_the_same_model(form, tmp_path):
    graph = read(tmp_path, FORMS[form], WEIGHTS)
    assert (graph.inputs[0].name, output(graph, [1, 1])) == ("größe", [2.5, -1])


def test_the_bin_is_found_in_any_letter_case_or_named(tmp_path):
    (tmp_path / "Net.v2.XML").write_bytes(ADDING.encode())
    (tmp_path / "NET.V2.BIN").write_bytes(WEIGHTS)
    (tmp_path / "other").write_bytes(WEIGHTS[4:] * 2)
    assert output(read_model(tmp_path / "Net.v2.XML"), [0, 0]) == [1.5, -2]
    assert output(read_model(tmp_path / "Net.v2.XML", tmp_path / "other"), [0, 0]) == [-2, -2]


def test_weights_are_mapped_read_only_even_when_unaligned(tmp_path):
    graph = read(tmp_path, net([const(0, offset=1, size=9), result(1)], {1: [0]}), b"x" + WEIGHTS + b"y")
    values = graph.outputs[0].value.node.op.reference()
    assert is_mapped(values)
    assert (values.tolist(), values.flags.writeable) == ([1.5, -2], False)


def test_operands_go_by_position_and_ports_by_file_order(tmp_path):
    subtract = layer(1, "Subtract", inputs=2).replace('<port id="0"/><port id="1"/>', '<port id="1"/><port id="0"/>')
    graph = read(tmp_path, net([result(0), parameter(9), subtract, parameter(5)], {1: [9, 5], 0: [1]}))
    assert names(graph.inputs) == [("parameter9",), ("parameter5",)]
    assert output(graph, [1, 1], [5, 7]) == [4, 6]


def test_layers_that_nothing_needs_are_not_built(tmp_path):
    layers = [parameter(0), parameter(1), layer(2, "Frobnicate", inputs=1), const(3, offset=99), result(4)]
    assert [node.name for node in read(tmp_path, net(layers, {2: [0], 4: [0]})).nodes] == ["parameter0", "parameter1"]


def test_a_long_chain_does_not_exhaust_the_stack(tmp_path):
    layers = [parameter(0), *(layer(n, "Negative", inputs=1) for n in range(1, 2000)), result(2000)]
    assert output(read(tmp_path, net(layers[::-1], {n: [n - 1] for n in range(1, 2001)})), [1, 2]) == [-1, -2]


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("", ()),
        ("...", None),
        ("[ 0, ?, -1 ]", (0, Extent(), Extent())),
        ("1..8,..8,2..,3..3", (Extent(1, 8), Extent(0, 8), Extent(2), 3)),
        (f"1..{2**63 - 1}", (Extent(1),)),
    ],
)
def test_dimensions(text, shape, tmp_path):
    assert read(tmp_path, net([parameter(0, text), result(1)], {1: [0]})).inputs[0].value.node.op.shape == shape


def test_names_are_unique_on_each_side(tmp_path):
    inputs = [parameter(0, names=r"x,,a\,b,c\d"), parameter(1, names="x"), parameter(2, names="x"), parameter(3)]
    results = [result(4), result(5), result(6, own='output_names="z,y"'), result(7), result(8)]
    graph = read(tmp_path, net([*inputs, *results], {4: [1], 5: [1], 6: [1], 7: [3], 8: [3]}))
    assert names(graph.inputs) == [("a,b", r"c\d"), ("x",), ("x_1",), ("parameter3",)]
    assert names(graph.outputs) == [("x",), ("x_1",), ("y", "z"), ("parameter3",), ("parameter3_1",)]


def test_version_10_goes_by_layer_names_and_keeps_its_types(tmp_path):
    split = layer(2, "Split", 'num_splits="2"', inputs=2, outputs=2)
    layers = [parameter(0, dtype="f16", names="x"), const(1, "i64", ""), split, result(3, own='output_names="no"')]
    graph = read(tmp_path, net(layers, {2: [0, 1], 3: [(2, 1)]}, version=10), bytes(8))
    assert names(graph.inputs + graph.outputs) == [("parameter0", "x"), ("split2.1",)]
    assert [port.value.dtype for port in graph.inputs + graph.outputs] == [DType.f16, DType.f16]


@pytest.mark.parametrize(
    ("means", "expected"),
    [
        ('<channel id="1"><mean value="2"/></channel><channel id="0"><mean value="0.5"/></channel>', [-0.5, -2]),
        ('<channel><mean offset="4" size="4"/></channel><channel><mean offset="0" size="4"/></channel>', [2, -1.5]),
    ],
)
def test_means_are_subtracted_from_the_input_that_they_name(means, expected, tmp_path):
    block = f'<pre-process reference-layer-name="parameter1">{means}</pre-process>'
    text = net([parameter(0, "1,2,1,1"), parameter(1, "1,2,1,1"), result(2)], {2: [1]}, after=block)
    zeros = np.zeros((1, 2, 1, 1))
    assert np.ravel(output(read(tmp_path, text, WEIGHTS), zeros, zeros)).tolist() == expected


@pytest.mark.parametrize(
    ("dtype", "release", "data", "expected"),
    [
        ("u2", "2025.2.0-19140", [0b00_01_10_11, 0b11_000000], [0, 1, 2, 3, 3]),
        ("u2", "2025.3.0", [0b00_01_10_11, 0b11_000000], [3, 2, 1, 0, 0]),
        ("u2", "unknown", [0b00_01_10_11, 0b11_000000], [3, 2, 1, 0, 0]),
        ("u3", "2026.4.1", [0b00_01_10_11, 0b01_000000, 0b10011_000], [4, 1, 2, 7, 5]),
        ("u3", "2026.5.1", [0b10_001_100, 0b0_101_111_0], [4, 1, 2, 7, 5]),
        ("u6", "2024.6.0", [0x12, 0x3F, 0b00_01_10_11, 0x50, 0, 0b10_000000], [1, 18, 35, 63, 37]),
    ],
)
@pytest.mark.parametrize("entry", ['<Runtime_version value="{}"/>', '<info name="OpenVINO Runtime" value="{}"/>'])
def test_packed_weights_are_read_as_their_release_wrote_them(dtype, release, data, expected, entry, tmp_path):
    after = f"<rt_info>{entry.format(release)}</rt_info>"
    graph = read(tmp_path, net([const(0, dtype, "5", size=len(data)), result(1)], {1: [0]}, after=after), bytes(data))
    assert output(graph) == expected


def test_string_constants(tmp_path):
    data = np.array([3, 0, 2, 2, 5], "<i4").tobytes() + b"ab\0cd"
    graph = read(tmp_path, net([const(0, "string", "3", size=len(data)), result(1)], {1: [0]}), data)
    assert output(graph) == [b"ab", b"", b"\0cd"]


@pytest.mark.parametrize("mark", ['name="precise"', 'name="DisablePrecisionConversion" value="dynamic:f16"'])
def test_notes_on_layers_ports_and_the_model(mark, tmp_path):
    layout = '<rt_info><attribute name="layout" layout="[N,C]"/></rt_info>'
    precise = f"<rt_info><attribute {mark}/></rt_info>"
    negative = layer(1, "Negative", inputs=1, inside=precise, port="<dim>-1</dim><dim>7</dim>")
    after = '<rt_info><a><b value="1"/></a><info name="c d" value=""/></rt_info>'
    graph = read(tmp_path, net([parameter(0, "1,2", port=layout), negative, result(2)], {1: [0], 2: [1]}, after=after))
    first, second = graph.nodes
    assert (first.op.layout, first.precise, second.precise, second.hints) == ("[N,C]", False, True, ((Extent(), 7),))
    assert (graph.name, graph.metadata) == ("example", {"a": {"b": "1"}, "c d": ""})


@pytest.mark.parametrize("name", ["REF", "CPU", "GPU"])
@pytest.mark.parametrize("shape", ['variable_shape="..."', 'variable_shape="[...]"', ""])
def test_a_variable_of_dynamic_rank_may_change_its_shape(name, shape, tmp_path):
    layers = [
        parameter(0, "..."),
        const(1),
        layer(2, "ReadValue", f'variable_id="v" variable_type="f32" {shape}', inputs=1, opset="opset6"),
        layer(3, "Assign", 'variable_id="v"', inputs=1, opset="opset6"),
        layer(4, "Negative", inputs=1),
        result(5),
    ]
    model = read(tmp_path, net(layers, {2: [1], 3: [0], 4: [2], 5: [4]}), np.float32([1, 2]).tobytes())
    executable, state = device(name).compile(model), {}
    given = [np.float32([[3, 4, 5]]), np.float32([6]), np.float32([7])]
    assert [executable.run([x], state).outputs[0].tolist() for x in given] == [[-1, -2], [[-3, -4, -5]], [-6]]
