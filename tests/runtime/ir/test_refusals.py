"""A broken file gets an error that names the layer and the true cause."""

import numpy as np
import pytest
from ir_text import ADDING, const, graph, layer, net, parameter, read, result
from running import run

import twinfer
from twinfer.runtime import limits
from twinfer.runtime.errors import LimitError, ModelError
from twinfer.runtime.ir.reader import read_model
from twinfer.runtime.ir.writer import write_model
from twinfer.service.cli.files import OpenModel

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 8\n"
FIRST_EDGE = '<edge from-layer="0" from-port="10" to-layer="2" to-port="0"/>'


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (LFS, "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html></html>", "web page"),
        (b"\x08\x07\x12\x07pytorch", "ONNX"),
        (b"PK\x03\x04\x14\x00", "zip"),
        (np.arange(9, dtype="<f4").tobytes(), "binary data; are the XML and the bin swapped"),
        (b"404: Not Found", "begins with '404: Not Found'"),
        (ADDING[:300], "truncated"),
        (ADDING.encode("latin-1"), "not valid UTF-8 at byte"),
        ('<?xml version="1.0" encoding="rot13"?><net/>', "unknown encoding 'rot13'"),
        ('<!DOCTYPE net [<!ENTITY a "b">]><net version="11"/>', "DOCTYPE"),
        ("<net></layers>", "not well-formed"),
        ("<project/>", "not an OpenVINO IR"),
        ('<net version="7"/>', "IR version 7"),
        ('<net version="11"/>', "no <layers>"),
        (net([parameter(0)], {}), "no Result"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 24 else "",
)
def test_a_file_that_is_no_ir(content, cause, tmp_path):
    with pytest.raises(ModelError, match=cause):
        read(tmp_path, content)


def test_a_path_that_is_no_file(tmp_path):
    with pytest.raises(ModelError, match=r"'absent\.xml': No such file"):
        read_model(tmp_path / "absent.xml")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"Add"', '"Frobnicate"', "add2.*'Frobnicate' is unknown"),
        ('"Add" version="opset1"', '"Add" version="opset99"', "add2.*'opset99' is unknown"),
        ('"Add" version="opset1"', '"StringTensorPack" version="extension"', "add2.*'extension' is unknown"),
        ('"Add"', '"LSTMSequence"', "add2.*opset1 has no LSTMSequence"),
        ('"Add"', '"Negative"', "add2.*takes 1 inputs, not 2"),
        ('"Add"', '"Split"', "add2.*'num_splits' is missing"),
        ('<layer id="1"', '<layer id="0"', "parameter0.*const1.*same id"),
        ('<layer id="1"', '<layer id="one"', "const1.*id='one'"),
        ('from-layer="0"', 'from-layer="77"', "add2.*id 77 does not exist"),
        ('from-layer="0"', 'from-layer="2"', "add2.*depends on itself"),
        ('from-layer="0" from-port="10"', 'from-layer="0" from-port="4"', "port 4 of layer 'parameter0'"),
        ('to-port="1"', 'to-port="0"', "add2.*two edges"),
        ('to-port="1"', 'to-port="5"', "add2.*port 5, but"),
        (FIRST_EDGE, "", "add2.*no edge leads to its input port 0"),
        ('shape="2" element', 'shape="-2" element', "parameter0.*no size is -2"),
        ('shape="2" element', 'shape="8..1" element', r"parameter0.*no size is 8\.\.1"),
        ('shape="2" element', 'shape="1,,2" element', "parameter0.*empty"),
        ('shape="2" element_type="f32"', 'shape="2" element_type="dynamic"', "parameter0.*left open"),
        ('shape="2" element_type="f32"', 'shape="2" element_type="i32"', "add2.*i32 and f32"),
        ('shape="2" offset', 'shape="?" offset', "const1.*must be fixed"),
        ('offset="0"', 'offset="-8"', "const1.*-8, is negative"),
        ('offset="0"', 'offset="4"', "const1.*past the end"),
        ('size="8"', 'size="7"', "const1.*7 bytes, but 2 values of type f32 need 8"),
        ("</net>", "<pre-process><channel><mean value='1'/></channel></pre-process></net>", "pre-process.*rank"),
    ],
)
def test_a_broken_graph(old, new, cause, tmp_path):
    with pytest.raises(ModelError, match=cause):
        read(tmp_path, ADDING.replace(old, new), bytes(8))


@pytest.mark.parametrize(
    ("weights", "cause"),
    [(None, r"'model\.bin' is missing"), (b"", "truncated"), (LFS, "Git LFS pointer"), (ADDING.encode(), "IR's XML")],
    ids=["missing", "empty", "pointer", "xml"],
)
def test_a_bin_that_is_not_the_weights(weights, cause, tmp_path):
    with pytest.raises(ModelError, match=f"const1.*{cause}"):
        read(tmp_path, ADDING, weights)


@pytest.mark.parametrize("header", [[3, 0, 1, 2], [2, 0, 2, 1], [2, 0, 1, 3], [2, -1, 0, 1]])
def test_strings_that_leave_their_bytes(header, tmp_path):
    with pytest.raises(ModelError, match=r"const0.*strings"):
        read(
            tmp_path, net([const(0, "string", size=18), result(1)], {1: [0]}), np.array(header, "<i4").tobytes() + b"ab"
        )


def test_a_short_layer_cannot_have_a_huge_number_of_outputs(tmp_path):
    layers = [parameter(0, "?"), const(1, "i64", ""), layer(2, "Split", 'num_splits="999"', inputs=2), result(3)]
    with pytest.raises(ModelError, match=r"split2.*999 outputs, but it has 1 ports"):
        read(tmp_path, net(layers, {2: [0, 1], 3: [2]}), bytes(8))


def nested_ifs(depth):
    """Each level hands its condition to the next."""
    plain = parts = [parameter(0, "", "boolean"), result(1)], {1: [0]}
    entries = '<input external_port_id="0" internal_layer_id="0"/><output external_port_id="0" internal_layer_id="1"/>'
    for _ in range(depth):
        inside = "".join(
            f"<{side}_port_map>{entries}</{side}_port_map><{side}_body>{graph(*body)}</{side}_body>"
            for side, body in (("then", parts), ("else", plain))
        )
        parts = [*plain[0], layer(2, "If", inputs=1, opset="opset8", inside=inside)], {2: [0], 1: [2]}
    return net(*parts)


def test_bodies_nest_up_to_the_limit(tmp_path):
    write_model(read(tmp_path, nested_ifs(limits.BODY_NESTING)), tmp_path / "again.xml")
    for name in ("REF", "CPU"):
        assert run(name, read_model(tmp_path / "again.xml"), [np.array(True)]).outputs == [True]
    with pytest.raises(LimitError, match="nested deeper than the limit of 32"):
        read(tmp_path, nested_ifs(limits.BODY_NESTING + 1))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("else_body", "other", "no <else_body>"),
        ('<input external_port_id="0"', '<input external_port_id="3"', "takes input 3"),
        ('<input external_port_id="0"', '<input external_port_id="-1"', "gives nothing to layer 'parameter0'"),
        ('internal_layer_id="0"', 'internal_layer_id="1"', "id 1, which is not a Parameter"),
        ('internal_layer_id="1"', 'internal_layer_id="0"', "=0 is not a Result"),
    ],
)
def test_a_broken_port_map(old, new, cause, tmp_path):
    with pytest.raises(ModelError, match=f"if2.*{cause}"):
        read(tmp_path, nested_ifs(1).replace(old, new))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("<a>" * 1000, "nested deeper"),
        (net([parameter(0, ",".join("1" * 33)), result(1)], {1: [0]}), "parameter0.*rank 33"),
        (net([const(0, shape=f"0,{2**40},{2**40}"), result(1)], {1: [0]}), "const0.*too large"),
    ],
    ids=["depth", "rank", "strides"],
)
def test_a_file_beyond_a_limit(content, cause, tmp_path):
    with pytest.raises(LimitError, match=cause):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("limit", "cause"), [("LAYERS", "layers"), ("XML_ELEMENTS", "elements"), ("XML_BYTES", "bytes")]
)
def test_a_file_that_is_too_long(limit, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, limit, 3)
    with pytest.raises(LimitError, match=cause):
        read(tmp_path, ADDING, bytes(8))


def test_constants_that_share_bytes_cannot_multiply_memory(tmp_path, monkeypatch):
    monkeypatch.setenv("TWINFER_MAX_TENSOR_BYTES", "1000")
    data = np.array([1, 0, 500], "<i4").tobytes() + bytes(500)
    layers = [const(0, "string", "1", size=512), const(1, "string", "1", size=512), result(2), result(3)]
    with pytest.raises(LimitError, match=r"const1.*1,000 bytes"):
        read(tmp_path, net(layers, {2: [0], 3: [1]}), data)


@pytest.mark.parametrize("operand", [const(1, "dynamic", "0", size=1), const(1, size=999), const(1, "string", "1")])
def test_an_unsupported_layer_is_named_and_not_its_constant(operand, tmp_path):
    layers = [parameter(0), operand, layer(2, "BPETokenizer", inputs=2, opset="extension"), result(3)]
    with pytest.raises(ModelError, match="'BPETokenizer' is unknown"):
        read(tmp_path, net(layers, {2: [0, 1], 3: [2]}), bytes(8))


@pytest.mark.parametrize(("size", "is_doubted"), [(8, False), (64, False), (400, True), (1 << 20, True)])
def test_a_bin_much_longer_than_its_constants_reach_gets_a_warning(size, is_doubted, tmp_path):
    warnings = read(tmp_path, ADDING, bytes(size)).warnings
    assert [f"has {size:,} bytes" in text and "byte 8:" in text for text in warnings] == [True] * is_doubted


def test_the_constants_of_unused_layers_count_as_reached(tmp_path):
    text = ADDING.replace("</layers>", const(9, shape="1000", offset=8, size=4000) + "</layers>")
    assert read(tmp_path, text, bytes(4008)).warnings == ()


def test_the_library_and_the_command_line_show_the_warning(tmp_path, capsys):
    read(tmp_path, ADDING, bytes(400))
    with pytest.warns(UserWarning, match="may belong to another model"):
        twinfer.load(tmp_path / "model.xml", "REF")
    OpenModel(tmp_path / "model.xml", None)
    assert "the bin has 400 bytes" in capsys.readouterr().err
