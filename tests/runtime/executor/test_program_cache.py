"""A restart takes a large model's programs from the disk, and never takes another model's."""

import numpy as np
import pytest
from building import layer, model
from running import assert_agree, run

from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.executor import model as compiled
from twinfer.runtime.graph import Extent

INPUTS = [np.random.default_rng(0).standard_normal((9, 9)).astype(np.float32)]


@pytest.fixture
def count_traces(monkeypatch, tmp_path):
    """Gives a function that checks a freshly compiled graph against REF, and counts the traces that it took."""
    monkeypatch.setenv("TWINFER_CACHE", str(tmp_path))
    traces, trace = [], compiled.trace
    monkeypatch.setattr(compiled, "trace", lambda *args: traces.append(args) or trace(*args))

    def count(graph, inputs=INPUTS, name="CPU"):
        traces.clear()
        assert_agree(graph, run(name, graph, inputs).outputs, run("REF", graph, inputs).outputs)
        return len(traces)

    return count


def deep(seed=0, axis=0, scale=2.0, alpha=1.0, outputs=1):
    x = y = parameter("x", DType.f32, (Extent(), 9))
    for n in range(100):
        y = layer("Negative", y, name=f"negative{n}")
    weights = constant("weights", np.random.default_rng(seed).standard_normal((9, 9)), DType.f32)
    scaled = layer("Multiply", layer("MatMul", y, weights, name="product"), constant("s", scale, DType.f32), name="m")
    total = layer("ReduceSum", layer("Elu", scaled, alpha=alpha, name="elu"), [axis], name="sum")
    return model([x], *[total, scaled][:outputs])


@pytest.mark.parametrize("name", ["CPU", "GPU"])
def test_a_restart_traces_nothing_even_with_other_weights_or_lengths(count_traces, name):
    assert count_traces(deep(), name=name) == 1
    assert count_traces(deep(), name=name) == 0
    assert count_traces(deep(seed=1), [INPUTS[0][:4]], name) == 0


@pytest.mark.parametrize("change", [{"axis": 1}, {"scale": 4.0}, {"alpha": 0.5}, {"outputs": 2}], ids=str)
def test_a_model_that_lowers_differently_is_traced(count_traces, change):
    assert [count_traces(graph) for graph in (deep(), deep(**change), deep(), deep(**change))] == [1, 1, 0, 0]


def test_a_damaged_entry_is_traced_again(count_traces, tmp_path):
    count_traces(deep())
    (entry,) = (tmp_path / "programs").iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert [count_traces(deep()) for _ in range(2)] == [1, 0]
