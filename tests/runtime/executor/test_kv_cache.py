"""A KV cache in pages gives what the graph as written gives."""

import copy
import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from building import layer, model
from running import assert_agree, device
from transformer import ANY, feed, transformer

from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import InputError
from twinfer.runtime.graph import Port
from twinfer.runtime.ops.control.state import copy_variables

NATIVE = ["CPU", "GPU"]
SAMPLED = ["CPU", pytest.param("GPU", marks=pytest.mark.sweep)]


@functools.cache
def compiled(name):
    return device(name).compile(transformer())


def used_pages(executable):
    pool = executable.native_context.model.cache.pool
    return pool.used_bytes // pool.page_bytes


def follow(graph, executable, calls, tolerance=None, precision=None):
    """Make the calls on REF too, and return the device's state."""
    reference, state, expected = device("REF").compile(graph, precision), {}, {}
    for inputs in calls:
        outcome = executable.run(inputs, state)
        assert outcome.fallback_layers == 0
        assert_agree(graph, outcome.outputs, reference.run(inputs, expected).outputs, tolerance)
    held, wanted = executable.read_variables(state), copy_variables(expected)
    assert sorted(held) == sorted(wanted) != []
    for name, values in held.items():
        np.testing.assert_allclose(values, wanted[name], atol=tolerance or 2e-5, strict=True)
    return state


@pytest.mark.parametrize("name", NATIVE)
def test_a_sequence_crosses_pages_spans_and_the_pools_growth(name):
    executable = device(name).compile(transformer())
    calls = [feed(0, 13), feed(13, 1), feed(14, 3), feed(17, 240), feed(257, 1), feed(258, 300), feed(558, 1)]
    state = follow(transformer(), executable, calls)
    assert used_pages(executable) == 35
    state.clear()
    assert used_pages(executable) == 0


@pytest.mark.parametrize("name", NATIVE)
def test_beams_are_reordered_repeated_and_padded(name):
    first = feed(0, 21, (0, 0, 0))
    first[1][1, :4] = 0  # its first queries attend to nothing but masked keys
    calls = [first, feed(21, 1, (2, 0, 0)), feed(22, 12, (1, 1, 2, 0)), feed(34, 1, (3, 2))]
    follow(transformer(), compiled(name), calls, 2e-2)
    follow(transformer(), compiled(name), [feed(0, 21, (0, 0, 0)), *calls[1:]])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("CPU", {"repeats": 1, "width": 20, "value_width": 72, "beam": False, "sink": True}),
        ("CPU", {"heads": 1, "repeats": 7, "width": 8, "window": 5, "slope": 0.1}),
        pytest.param(
            "GPU",
            {"repeats": 1, "width": 20, "value_width": 136, "beam": False, "sink": True, "window": 5},
            marks=pytest.mark.sweep,
        ),
    ],
)
def test_other_heads_masks_and_sinks(name, options):
    graph = transformer(layers=1, **options)
    executable = device(name).compile(graph)
    state = follow(graph, executable, [feed(0, 70), feed(70, 1), feed(71, 2)])
    assert state and used_pages(executable) == 5


@pytest.mark.parametrize("name", NATIVE)
def test_a_reduced_precision_keeps_narrow_pages(name):
    graph = transformer(layers=1)
    executable = device(name).compile(graph, "f16")
    state = follow(graph, executable, [feed(0, 20), feed(20, 1)], 2e-2)
    assert state and executable.native_context.model.cache.pool.used_bytes == 2 * 16 * 2 * (16 + 16) * 2


@pytest.mark.parametrize("name", NATIVE)
@pytest.mark.parametrize("fork", [dict, copy.deepcopy])
def test_a_copy_of_a_state_goes_its_own_way(name, fork):
    executable, state, alone = compiled(name), {}, {}
    executable.run(feed(0, 21), state)
    saved = fork(state)
    executable.run(feed(21, 2, seed=1), state)
    other = executable.run(feed(21, 2, seed=2), saved).outputs
    for inputs in (feed(0, 21), feed(21, 2, seed=1)):
        executable.run(inputs, alone)
    np.testing.assert_array_equal(
        executable.run(feed(23, 1), state).outputs, executable.run(feed(23, 1), alone).outputs
    )
    executable.run(feed(0, 21), alone := {})
    np.testing.assert_array_equal(other, executable.run(feed(21, 2, seed=2), alone).outputs)


def test_what_pages_cannot_serve_runs_as_it_was_written():
    follow(transformer(), compiled("CPU"), [feed(0, 5, (0, 0)), feed(5, 1, (-1, 7)), feed(6, 1, (0, 1))])


def test_a_wrong_mask_is_refused_as_on_the_reference_and_changes_nothing():
    complaints = []
    for executable in (compiled("CPU"), device("REF").compile(transformer())):
        executable.run(feed(0, 5), state := {})
        wrong = feed(5, 1)
        wrong[1] = np.ones((1, 3), np.int64)
        with pytest.raises(InputError) as error:
            executable.run(wrong, state)
        complaints.append(
            (str(error.value).split(":")[0].rstrip("0123456789'")[:12], executable.run(feed(5, 1), state))
        )
    assert complaints[0][0] == complaints[1][0]
    assert_agree(transformer(), complaints[0][1].outputs, complaints[1][1].outputs)


def test_an_output_in_the_middle_of_the_cache_reads_the_pages():
    graph = transformer(layers=1)
    (joined,) = [node for node in graph.nodes if node.name == "key0/concat"]
    graph = replace(graph, outputs=(*graph.outputs, Port("keys", joined.outputs[0])))
    executable = device("CPU").compile(graph)
    state = follow(graph, executable, [feed(0, 18), feed(18, 2)])
    assert state and used_pages(executable) == 2


def test_sequences_on_many_threads_share_a_growing_pool():
    executable = device("CPU").compile(transformer())

    def generate(seed, context):
        state = {}
        return [context.run(feed(past, 40, seed=seed), state).outputs[0] for past in range(0, 400, 40)]

    with ThreadPoolExecutor(4) as threads:
        together = list(threads.map(generate, range(4), [executable.open_context() for _ in range(4)]))
    np.testing.assert_array_equal(together, [generate(seed, executable) for seed in range(4)])


@pytest.mark.parametrize("name", SAMPLED)
def test_an_initial_value_is_computed_once_and_attended_to_in_one_kernel(name):
    rng = np.random.default_rng(0)
    query, encoded = parameter("query", DType.f32, (1, 2, ANY, 20)), parameter("encoded", DType.f32, (1, 2, ANY, 8))
    weights = [constant(side, rng.normal(size=(8, 20)), DType.f32) for side in "kv"]
    cross = [
        layer("ReadValue", layer("MatMul", encoded, w, name="projection"), variable_id=w.node.name) for w in weights
    ]
    graph = model([query, encoded], layer("ScaledDotProductAttention", query, *cross, name="attention"))
    graph = replace(graph, sinks=tuple(layer("Assign", x, variable_id=x.node.op.variable_id).node for x in cross))
    calls = [[rng.normal(size=shape).astype(np.float32) for shape in ((1, 2, n, 20), (1, 2, 301, 8))] for n in (9, 1)]
    executable = device(name).compile(graph)
    state = follow(graph, executable, calls)
    assert [time.layers for time in executable.profile(calls[1], state)] == [("attention",)]
    assert ("projection",) in [time.layers for time in executable.profile(calls[1])]


def test_a_tied_embedding_is_never_widened_as_a_whole():
    ids = parameter("ids", DType.i64, (1, ANY))
    stored = constant("table", np.random.default_rng(0).normal(size=(4096, 64)), DType.bf16)
    table = layer("Convert", stored, destination_type=DType.f32, name="widen")
    graph = model(
        [ids], layer("MatMul", layer("Gather", table, ids, 0, name="embed"), table, transpose_b=True, name="head")
    )
    kernels = device("CPU").compile(graph).profile([np.array([[5]])])
    assert [set(kernel.layers) - {"widen"} for kernel in kernels] == [{"embed"}, {"head"}]
