import json

import numpy as np
import pytest
from building import layer, model
from planting import stored

from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import InputError
from twinfer.runtime.quantisation import compare_quantised
from twinfer.service.cli import main

X = np.random.default_rng(9).standard_normal((32, 64)).astype(np.float32)
WEIGHTS = np.random.default_rng(0).standard_normal((4, 64, 64)).astype(np.float32) / 8
NAMES = ("embed", "left", "right", "head")


def scalar(value):
    return constant("scalar", value, DType.f32)


def fake_quantize(x, name, limit):
    return layer("FakeQuantize", x, *map(scalar, (-limit, limit, -limit, limit)), levels=255, name=name)


def through_bytes(x, name, limit):
    """This is the form that an ONNX model's QuantizeLinear and DequantizeLinear take."""
    codes = layer("FakeQuantize", x, *map(scalar, (-limit, limit, 0, 254)), levels=255, name=name)
    floats = layer("Convert", layer("Convert", codes, destination_type=DType.u8), destination_type=DType.f32)
    return layer("Multiply", layer("Subtract", floats, scalar(127)), scalar(limit / 127))


def network(quantise=None, limits=(), steps=(), names=NAMES, smooth=False):
    """Four products, of which the middle two read one tensor. `limits` and `steps` spoil some, by position."""

    def product(x, n):
        weights = WEIGHTS[n]
        if smooth and n == 3:
            x, weights = layer("Multiply", x, scalar(0.5), name="smooth"), weights * 2
        if quantise:
            x = quantise(x, f"fq{n}", dict(limits).get(n, 5))
        if not quantise and not steps:
            return layer("MatMul", x, constant(f"w{n}", weights, DType.f32), name=names[n])
        step = dict(steps).get(n, np.abs(weights).max() / 127)
        codes = layer("Convert", constant("codes", np.rint(weights / step), DType.i8), destination_type=DType.f32)
        return layer("MatMul", x, layer("Multiply", codes, scalar(step), name=f"w{n}"), name=names[n])

    x = parameter("x", DType.f32, X.shape)
    hidden = layer("Relu", product(x, 0), name="relu")
    return model([x], product(layer("Add", product(hidden, 1), product(hidden, 2), name="sum"), 3))


@pytest.mark.parametrize("quantise", [fake_quantize, through_bytes])
@pytest.mark.parametrize("limit", [0.5, 200])
def test_a_badly_calibrated_range_is_named(quantise, limit):
    report = compare_quantised(network(), network(quantise, {1: limit}), [X])
    worst, *others = report.layers
    assert (worst.layer, worst.cause, worst.source) == ("left", "activations", "fq1")
    assert max(row.own_error for row in others) < 0.03 < 0.2 < worst.own_error
    assert next(row for row in others if row.layer == "head").accumulated_error > 0.15
    quantiser = report.quantisers[0]
    assert (quantiser.layer, quantiser.range, quantiser.clipped > 0.2) == ("fq1", (-limit, limit), limit < 1)
    assert (report.unpaired.original, report.unpaired.quantised) == ([], [])


def test_the_errors_are_those_that_numpy_gives():
    report = compare_quantised(network(), network(steps={0: 0.1, 3: 0.05}), [X])

    def run(weights):
        hidden = np.maximum(X @ weights[0], 0)
        return hidden @ weights[1] + hidden @ weights[2]

    steps = [0.1, *(np.abs(w).max() / 127 for w in WEIGHTS[1:3]), 0.05]
    rounded = [np.rint(w / step) * step for w, step in zip(WEIGHTS, steps, strict=True)]
    right = run(WEIGHTS) @ WEIGHTS[3]
    own, accumulated = (np.linalg.norm(run(w) @ rounded[3] - right) / np.linalg.norm(right) for w in (WEIGHTS, rounded))
    first, second = report.layers[:2]
    assert [(row.layer, row.cause, row.source) for row in (first, second)] == [
        ("embed", "weights", "w0"),
        ("head", "weights", "w3"),
    ]
    assert (second.own_error, second.accumulated_error) == pytest.approx((own, accumulated), rel=1e-3)


def test_numbered_names_that_mean_other_layers_do_not_mislead():
    original = network(names=[f"MatMul_{n}" for n in range(4)])
    report = compare_quantised(original, network(fake_quantize, names=[f"MatMul_{n + 1}" for n in range(4)]), [X])
    pairs = {row.layer: (row.original, row.paired_by) for row in report.layers if row.op == "MatMul"}
    assert pairs == {f"MatMul_{n + 1}": (f"MatMul_{n}", "structure") for n in range(4)}


def test_a_layer_without_a_counterpart_is_listed_and_counts_towards_the_next():
    report = compare_quantised(network(), network(fake_quantize, smooth=True), [X])
    assert (report.unpaired.original, report.unpaired.quantised) == ([], ["smooth"])
    assert 0 < next(row for row in report.layers if row.layer == "head").own_error < 0.05


def test_a_model_against_itself_has_no_error():
    report = compare_quantised(network(), network(), [X])
    assert {(row.own_error, row.accumulated_error, row.cause) for row in report.layers} == {(0, 0, None)}


def test_models_that_do_not_go_together_are_refused():
    x, y = (parameter(name, DType.f32, X.shape) for name in "xy")
    for first, second, words in (
        (network(fake_quantize), network(), "float model first"),
        (network(), model([x, y], layer("Add", x, y)), "different inputs"),
        (network(), model([x], layer("Sin", x)), "no layer"),
    ):
        with pytest.raises(InputError, match=words):
            compare_quantised(first, second, [X])


def test_the_command_names_the_range_in_words_and_in_json(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    stored(network(), tmp_path, "float")
    stored(network(fake_quantize, {2: 0.3}), tmp_path, "int8")
    np.save("x.npy", X)

    def run(flags):
        with pytest.raises(SystemExit) as ending:
            main(f"quant-compare float.xml int8.xml {flags}".split())
        assert ending.value.code == 0
        return capsys.readouterr()

    text, complaints = run("")
    assert ("mostly from the quantiser fq2." in text, "were generated" in complaints) == (True, True)
    report = json.loads(run("-i x.npy --json").out)
    assert (report["layers"][0]["source"], report["warnings"], report["outputs"][0]["output"]) == ("fq2", [], "y0")
