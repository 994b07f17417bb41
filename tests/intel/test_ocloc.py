"""Intel's GPU compiler takes our kernels, and keeps the GEMM template in registers. Nothing runs: see docs/gpus.md."""

import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from building import layer, model
from gpus import ARC_A770, TIGER_LAKE, SourceOnlyBackend, as_device, list_cases
from hand_kernels import OUT, SIZE, counters

from twinfer.kernels.gpu import tiles
from twinfer.kernels.gpu.compiler import compile_kernel
from twinfer.kernels.gpu.function import write_program
from twinfer.kernels.ir.expr import F32
from twinfer.kernels.ir.kernel import Buffer, Kernel, Store
from twinfer.kernels.ir.rewrite import load
from twinfer.runtime.boundary import parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.executor.partitioning import has_type
from twinfer.runtime.graph import Extent
from twinfer.runtime.ir.reader import read_model
from twinfer.runtime.ops.registry import definitions

CHIPS = {"tgllp": TIGER_LAKE, "dg2": ARC_A770}
MODELS = Path(__file__).parents[2] / "build" / "bench"
FEEDS = {
    "resnet50": [np.zeros((1, 3, 224, 224), np.float32)],
    "minilm": [np.ones((2, 128), np.int64)] * 2,
}
FAMILIES = sorted({definition.__module__.split(".")[3] for definition in definitions() if definition.samples})
BUNDLE = 64

pytestmark = pytest.mark.parametrize("chip", CHIPS)


def generate(hardware, cases, precision=None):
    """Return the functions that this hardware would be given for these graphs and inputs."""
    backend = SourceOnlyBackend(hardware)
    for graph, inputs in cases:
        as_device(backend).compile(graph, precision).run(inputs)
    return list(backend.functions.values())


@pytest.fixture
def compile_for_chip(chip, tmp_path):
    """Give a function that compiles, raises if the compiler refuses, and returns the names of the GEMMs that spill."""
    if not shutil.which("ocloc"):
        pytest.fail("ocloc is not on PATH; it is in Debian 12's and Ubuntu's intel-opencl-icd")

    def compile_all(functions, wide=False):
        assert functions
        log = ""
        for first in range(0, len(functions), BUNDLE):
            (tmp_path / "kernels.cl").write_text(write_program(functions[first : first + BUNDLE], CHIPS[chip], wide))
            options = "-cl-std=CL1.2 -cl-fp32-correctly-rounded-divide-sqrt"
            command = ["ocloc", "compile", "-file", "kernels.cl", "-device", chip, "-options", options]
            done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
            if done.returncode:
                raise RuntimeError(done.stdout + done.stderr)
            log += done.stdout + done.stderr
        return re.findall(r"kernel (product_\w+) .* spilled", log)

    return compile_all


@pytest.mark.parametrize("family", FAMILIES)
def test_the_samples(chip, compile_for_chip, family):
    members = [definition for definition in definitions() if definition.__module__.split(".")[3:4] == [family]]
    cases = [case for definition in members for _, case in list_cases(definition)]
    without_f64 = [case for case in cases if not any(has_type(node, DType.f64) for node in case.graph.nodes)]
    if not (functions := generate(CHIPS[chip], without_f64)):
        pytest.skip("these ops have no kernels")
    assert compile_for_chip(functions) == []


@pytest.mark.parametrize("precision", [None, "f16"], ids=["f32", "f16"])
@pytest.mark.parametrize("name", FEEDS)
def test_a_real_model(chip, compile_for_chip, name, precision):
    functions = generate(CHIPS[chip], [(read_model(MODELS / name / "model.xml"), FEEDS[name])], precision)
    assert {"product_32x64", "product_128x64"} <= {function.name.rpartition("x")[0] for function in functions}
    assert compile_for_chip(functions) == []


def test_a_concat_of_many_inputs(chip, compile_for_chip):
    inputs = [parameter(f"x{n}", DType.f32, (Extent(), 2)) for n in range(300)]
    cases = [(model(inputs, layer("Concat", *inputs, axis=0)), [np.zeros((1, 2), np.float32)] * len(inputs))]
    assert compile_for_chip(generate(CHIPS[chip], cases)) == []


def test_many_arguments_are_refused_unless_they_go_in_a_block(chip, compile_for_chip):
    (i,) = counters(SIZE)
    terms = [load(Buffer(n, F32), i) for n in range(1, 301)]
    while len(terms) > 1:
        terms = [*terms[2:], terms[0] + terms[1]]
    kernel = Kernel((i,), (Store(OUT, i, terms[0]),))
    for wide in (False, True):
        compile_for_chip(compile_kernel(kernel, CHIPS[chip]).functions, wide)
    with pytest.raises(RuntimeError, match="size of kernel arguments"):
        compile_for_chip(compile_kernel(kernel, replace(CHIPS[chip], parameter_bytes=1 << 20)).functions)


def test_doubles_are_refused(chip, compile_for_chip):
    x = parameter("x", DType.f64, (4,))
    with pytest.raises(RuntimeError, match="double"):
        compile_for_chip(generate(replace(CHIPS[chip], has_f64=True), [(model([x], layer("Exp", x)), [np.ones(4)])]))


def test_a_spill_is_noticed(chip, compile_for_chip, monkeypatch):
    monkeypatch.setattr(tiles, "FEW_REGISTERS", (tiles.Tile(128, 128, 16, 16, 8),))
    x = parameter("x", DType.f32, (256, 256))
    cases = [(model([x], layer("MatMul", x, x)), [np.ones((256, 256), np.float32)])]
    assert len(compile_for_chip(generate(CHIPS[chip], cases))) == 1
