"""Which passes a device gets, and how a user sees or skips them."""

import numpy as np
import pytest
from building import layer, model
from planting import stored
from running import assert_agree, device, run

from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import InputError
from twinfer.runtime.ir.reader import read_model
from twinfer.runtime.passes.pipeline import Capabilities, trace_passes
from twinfer.service.cli import main

INPUTS = [np.linspace(-1, 1, 64, dtype=np.float32).reshape(2, 32)]


def quantised():
    """A model that every pass has work in."""
    x, rng = parameter("x", DType.f32, (2, 32)), np.random.default_rng(0)
    levels = layer("FakeQuantize", x, *(constant("limit", end, DType.f32) for end in (-1, 1, -1, 1)), levels=256)

    def product():
        codes = layer("Convert", constant("q", rng.integers(-9, 9, (8, 32)), DType.i8), destination_type=DType.f32)
        return layer("MatMul", levels, layer("Multiply", codes, constant("s", 0.5, DType.f32)), transpose_b=True)

    return model([x], layer("Relu", layer("Add", product(), product())))


def twinfer(capsys, *arguments):
    with pytest.raises(SystemExit) as ending:
        main(["passes", *map(str, arguments)])
    return ending.value.code, *capsys.readouterr()


@pytest.mark.parametrize(
    ("capabilities", "precision", "names"),
    [
        (Capabilities(), None, "coerce decompress"),
        (
            Capabilities(compiles=True, multiplies_bytes=True),
            "bf16",
            "coerce decompress int8 round fold defer attend page",
        ),
        (
            Capabilities(compiles=True, prefers_wide_products=True),
            None,
            "coerce decompress fold defer merge attend page",
        ),
    ],
)
def test_capabilities_choose_the_passes(capabilities, precision, names):
    assert [name for name, _ in trace_passes(quantised(), capabilities, precision)] == names.split()


def test_a_pass_can_be_switched_off(monkeypatch):
    graph = quantised()
    fused = len(device("CPU").compile(graph).profile(INPUTS))
    monkeypatch.setenv("TWINFER_SKIP_PASSES", "decompress, int8,fold,FUSE")
    assert len(device("CPU").compile(graph).profile(INPUTS)) > fused
    assert_agree(graph, run("CPU", graph, INPUTS).outputs, run("REF", graph, INPUTS).outputs)
    monkeypatch.setenv("TWINFER_SKIP_PASSES", "flod")
    with pytest.raises(InputError, match=r"TWINFER_SKIP_PASSES names no pass 'flod'.*fold"):
        device("CPU").compile(graph)


@pytest.mark.parametrize(("name", "products"), [("decompress", 2), ("round", 2), ("fold", 2), ("merge", 1)])
def test_a_dump_is_IR_that_computes_the_same(name, products, capsys, tmp_path):
    graph, dump = quantised(), tmp_path / "dump.xml"
    stored(graph, tmp_path, "net")
    status, said, _ = twinfer(capsys, tmp_path / "net.xml", "-d", "GPU@f16", "--dump-after", name, "-o", dump)
    assert (status, "merge" in said, "int8" in said) == (0, True, False)
    dumped = read_model(dump)
    assert sum(node.op.type_name == "MatMul" for node in dumped.nodes) == products
    assert_agree(graph, run("REF", dumped, INPUTS).outputs, run("REF", graph, INPUTS).outputs, 0.02)


def test_the_graph_after_int8_lowering_can_be_read_back(tmp_path):
    graph = quantised()
    stored(dict(trace_passes(graph, Capabilities(multiplies_bytes=True), None))["int8"], tmp_path, "dump")
    y, alarm = run("REF", read_model(tmp_path / "dump.xml"), INPUTS).outputs
    assert_agree(graph, [y], run("REF", graph, INPUTS).outputs)
    assert alarm == 1


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--skip flod", "--skip names no pass 'flod'"),
        ("--skip fold --dump-after fold -o dump.xml", "no pass 'fold' ran on CPU"),
        ("--dump-after fold -o net.xml", "net.xml is already there"),
        ("--dump-after fold", "go together"),
        ("-d OV:CPU", "runs none of twinfer's passes"),
    ],
)
def test_a_dump_that_cannot_be_made_says_why(flags, words, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stored(quantised(), tmp_path, "net")
    status, _, complaint = twinfer(capsys, "net.xml", *flags.split())
    assert status == 2
    assert words in complaint
