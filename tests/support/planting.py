"""Fixtures' parts for the device PLANTED, and a network to plant faults in."""

import sys
from pathlib import Path

import numpy as np
from building import layer, model

from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.ir.writer import write_model
from twinfer.runtime.workers import ModelFiles

FOLDER = Path(__file__).with_name("planted")


def planter(monkeypatch, folder):
    """Makes PLANTED a device for one test. Returns a function that sets its faults."""
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setenv("PYTHONPATH", str(FOLDER))
    import twinfer_planted

    monkeypatch.setenv(twinfer_planted.VARIABLE, str(plan := folder / "plan.json"))

    def plant(*faults):
        twinfer_planted.write_plan(plan, *(twinfer_planted.Plant(*fault) for fault in faults))

    plant()
    return plant


def network(blocks=8, shape=(6, 16), dtype=DType.f32):
    """Layers product0, bias0, tanh0, product1, ..."""
    rng, width = np.random.default_rng(0), shape[-1]
    x = y = parameter("x", dtype, shape)
    for n in range(blocks):
        weight = constant(f"weight{n}", rng.standard_normal((width, width)) / width**0.5, dtype)
        y = layer("MatMul", y, weight, name=f"product{n}")
        y = layer("Add", y, constant(f"offset{n}", rng.standard_normal(width) / 4, dtype), name=f"bias{n}")
        y = layer("Tanh", y, name=f"tanh{n}")
    return model([x], y)


def stored(graph, folder, name="model"):
    write_model(graph, folder / f"{name}.xml")
    return ModelFiles(folder / f"{name}.xml")


def repro_command(folder):
    return [sys.executable, str(folder / "repro.py")]


def large_angles():
    """Rounding ruins its output, unless the product `angles` is kept in f32."""
    rng, x = np.random.default_rng(0), parameter("x", DType.f32, (4, 64))
    first, second = (constant(f"gain{gain}", rng.standard_normal((64, 64)) * gain / 8, DType.f32) for gain in (1, 400))
    hidden = layer("Tanh", layer("MatMul", x, first, name="first"), name="tanh")
    return model([x], layer("Sin", layer("MatMul", hidden, second, name="angles"), name="sin"))
