"""Fusion and layout must never change a result."""

import pytest
from running import assert_agree, run

from twinfer.runtime.probe.random_graphs import random_case

TOLERANCE = 1e-4  # errors add up over a graph's layers


def seeds(quick, full):
    return [pytest.param(seed, marks=pytest.mark.sweep if seed >= quick else ()) for seed in range(full)]


@pytest.mark.parametrize("seed", seeds(30, 600))
def test_fused_and_unfused_agree_with_the_reference_on_the_CPU(seed, monkeypatch):
    graph, inputs = random_case(seed)
    expected = run("REF", graph, inputs).outputs
    for skipped in ("", "fuse"):
        monkeypatch.setenv("TWINFER_SKIP_PASSES", skipped)
        outcome = run("CPU", graph, inputs)
        assert_agree(graph, outcome.outputs, expected, TOLERANCE)
        assert outcome.fallback_layers == 0


@pytest.mark.parametrize("seed", seeds(5, 150))
def test_the_GPU_agrees_with_the_reference(seed):
    graph, inputs = random_case(seed)
    assert_agree(graph, run("GPU", graph, inputs).outputs, run("REF", graph, inputs).outputs, TOLERANCE)


def test_a_seed_always_gives_the_same_case():
    first, second = random_case(7), random_case(7)
    assert [node.name for node in first.graph.nodes] == [node.name for node in second.graph.nodes]
    assert [a.tobytes() for a in first.inputs] == [a.tobytes() for a in second.inputs]
