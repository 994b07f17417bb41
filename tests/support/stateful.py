"""Small models with variables, and the fixture's part for the device FICKLE."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from building import layer, model

from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Extent

FOLDER = Path(__file__).with_name("fickle")
ANY = Extent()


def quirk_setter(monkeypatch, folder):
    """Makes FICKLE a device for one test. Returns a function that sets its one fault, or none."""
    monkeypatch.syspath_prepend(FOLDER)
    monkeypatch.setenv("PYTHONPATH", str(FOLDER))
    import twinfer_fickle

    monkeypatch.setenv(twinfer_fickle.VARIABLE, str(plan := folder / "quirks.json"))

    def quirk(name=None, **conditions):
        twinfer_fickle.write_plan(plan, *([twinfer_fickle.Quirk(name, **conditions)] if name else []))

    quirk()
    return quirk


def dense(x, name, width=16):
    weights = np.random.default_rng(sum(name.encode())).standard_normal((width, width)) / width**0.5
    return layer("MatMul", x, constant(f"{name}.weight", weights, DType.f32), name=name)


def read(variable, shape, *initial):
    return layer(
        "ReadValue",
        *initial,
        name=f"read_{variable}",
        variable_id=variable,
        variable_type=DType.f32,
        variable_shape=shape,
    )


def with_state(graph, **written):
    sinks = (layer("Assign", value, name=f"write_{name}", variable_id=name).node for name, value in written.items())
    return replace(graph, sinks=tuple(sinks))


def recurrent(width=16):
    """A cell whose output shows `hidden` at once, and `delayed` one step after it is written."""
    x, shape = parameter("x", DType.f32, (2, width)), (2, width)
    total = layer("Add", dense(x, "input", width), dense(read("hidden", shape), "recurrence", width), name="total")
    hidden = layer("Tanh", total, name="cell")
    y = layer("Add", dense(hidden, "head", width), read("delayed", shape), name="sum")
    return with_state(model([x], y), hidden=hidden, delayed=layer("Sigmoid", x, name="gate"))


def decoder(positions=64):
    """One attention head over a KV cache, with the inputs of an Optimum export."""
    ids, mask, places = (parameter(n, DType.i64, (ANY, ANY)) for n in ("input_ids", "attention_mask", "position_ids"))
    beams, rng = parameter("beam_idx", DType.i32, (ANY,)), np.random.default_rng(0)
    words, waves = (constant(f"table{size}", rng.standard_normal((size, 16)), DType.f32) for size in (50, positions))
    x = layer("Add", layer("Gather", words, ids, 0), layer("Gather", waves, places, 0))
    empty = layer("Concat", layer("Gather", layer("ShapeOf", ids), [0], 0), [0, 16], axis=0)
    past = read("cache", (ANY, ANY, 16), layer("Broadcast", constant("zero", 0, DType.f32), empty))
    cache = layer("Concat", layer("Gather", past, beams, 0), dense(x, "key"), axis=1, name="append")
    kept = layer("Unsqueeze", layer("Convert", mask, destination_type=DType.f32), 1)
    scores = layer("Multiply", layer("MatMul", x, cache, transpose_b=True), constant("scale", 0.25, DType.f32))
    weights = layer("Multiply", layer("Softmax", scores, axis=-1), kept, name="masked")
    return with_state(model([ids, mask, places, beams], dense(layer("MatMul", weights, cache), "head")), cache=cache)
