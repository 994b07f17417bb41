"""Control flow and state, against values worked out by hand. The samples compare devices and OpenVINO."""

import itertools
import time
import weakref

import numpy as np
import pytest
from running import device, run

from twinfer.runtime.analysis.shape_inference import infer
from twinfer.runtime.boundary import constant, parameter
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import DeadlineError, InputError, LimitError, ModelError
from twinfer.runtime.graph import Extent, Graph, Node, Port, Value
from twinfer.runtime.ops.control.bodies import body_of, layer, newest
from twinfer.runtime.ops.control.conditional import Branch, If
from twinfer.runtime.ops.control.loops import BodyInput, BodyOutput, Loop, Span, TensorIterator
from twinfer.runtime.ops.control.state import Assign, ReadValue
from twinfer.runtime.ops.samples import Sample, fixed, given, normal
from twinfer.runtime.ops.sequence.recurrent_sequences import RNNSequence

I32, ANY = DType.i32, Extent()
ON_HOST = pytest.mark.parametrize("name", ["REF", "CPU"])


def model(op, *operands):
    inputs = [value for value in operands if value.node.op.type_name == "Parameter"]
    return body_of(inputs, Node("steered", op, operands).outputs).graph


def ints(*values):
    return [np.array(value, np.int32) for value in values]


def lists(outcome):
    assert outcome.fallback_layers == 0
    return [output.tolist() for output in outcome.outputs]


def shapes(graph):
    return [infer(graph).declared(port.value) for port in graph.outputs]


def doubling_loop(trips, grows=False):
    """Its outputs are the last value, and all of them joined."""
    x = parameter("x", I32, (1,))
    doubled = Value(Node("twice", newest("Concat", axis=0), (x, x))) if grows else layer("Add", x, x)
    body = body_of([x], [doubled, constant("go on", True, DType.boolean)])
    outputs = (BodyOutput(0), BodyOutput(0, Span(axis=0)))
    loop = Loop(body=body, inputs=(BodyInput(2, carried=0),), outputs=outputs, condition=1)
    return model(loop, trips, constant("begin", True, DType.boolean), parameter("first", I32, (1,)))


@ON_HOST
def test_a_loop_takes_any_number_of_steps_without_compiling_again(name):
    executable = device(name).compile(doubling_loop(parameter("trips", I32, ())))
    assert lists(executable.run(ints(0, [3]))) == [[3], []]
    assert lists(executable.run(ints(7, [1]))) == [[128], [2, 4, 8, 16, 32, 64, 128]]
    kernels = len(executable.sources())
    assert lists(executable.run(ints(23, [1]))) == [[2**23], [2**n for n in range(1, 24)]]
    assert len(executable.sources()) == kernels


@ON_HOST
def test_a_carried_value_may_outgrow_the_shape_that_the_body_declares(name):
    graph = doubling_loop(constant("trips", 3), grows=True)
    assert shapes(graph) == [(ANY,), (ANY,)]
    assert lists(run(name, graph, ints([5]))) == [[5] * 8, [5] * 14]


def test_a_loop_has_static_shapes_where_its_steps_are_known():
    assert shapes(doubling_loop(constant("trips", 4))) == [(1,), (4,)]
    assert shapes(doubling_loop(parameter("trips", I32, ()))) == [(1,), (ANY,)]


@ON_HOST
def test_an_endless_loop_ends_at_the_deadline(name):
    with pytest.raises(DeadlineError):
        device(name).compile(doubling_loop(constant("trips", -1))).run(ints([1]), deadline=time.monotonic() + 0.1)


def test_an_endless_loop_cannot_collect_more_than_a_tensor_may_hold(monkeypatch):
    monkeypatch.setenv("TWINFER_MAX_TENSOR_BYTES", "100")
    with pytest.raises(LimitError, match="steered"):
        run("REF", doubling_loop(constant("trips", -1)), ints([1]))


def iterator(*spans, size=ANY):
    """It joins the parts of its first input, in the order of the steps."""
    parts = [parameter(f"part{n}", I32, (span.part_size,)) for n, span in enumerate(spans)]
    inputs = tuple(itertools.starmap(BodyInput, enumerate(spans)))
    op = TensorIterator(body=body_of(parts, parts[:1]), inputs=inputs, outputs=(BodyOutput(0, Span(axis=0)),))
    return model(op, *(parameter(f"x{n}", I32, (size,)) for n in range(len(spans))))


@ON_HOST
@pytest.mark.parametrize(
    ("span", "expected"),
    [
        (Span(0, start=-1, end=0, stride=-1), [5, 4, 3, 2, 1, 0]),
        (Span(-1, start=1, end=3), [1, 2, 3]),
        (Span(0, end=6, stride=2), [0, 2, 4]),
        (Span(0, start=-1, end=0, stride=-2, part_size=2), [4, 5, 2, 3, 0, 1]),
        (Span(0, start=8, end=9), []),
    ],
)
def test_slicing(name, span, expected):
    assert shapes(iterator(span, size=6)) == [(len(expected),)]
    assert lists(run(name, iterator(span), ints(range(6)))) == [expected]


def test_sliced_inputs_must_last_equally_long():
    with pytest.raises(InputError, match=r"steered.*differ: 2 and 3"):
        run("REF", iterator(Span(0), Span(0)), ints([1, 2], [1, 2, 3]))


def choice(then_size, else_size, size=2, condition=None):
    def adding(size):
        x = parameter("x", I32, None)
        return Branch(body_of([x], [layer("Add", x, constant("table", np.ones((size, size)), I32))]), (1,), (0,))

    op = If(then_branch=adding(then_size), else_branch=adding(else_size))
    return model(op, condition or parameter("condition", DType.boolean, ()), parameter("x", I32, (size,)))


def test_an_if_keeps_the_sizes_that_its_branches_share():
    graph = choice(2, 2)
    assert shapes(graph) == [(2, 2)]
    assert shapes(choice(2, 3, size=1)) == [(ANY, ANY)]
    assert shapes(choice(2, 3, size=1, condition=constant("never", False, DType.boolean))) == [(3, 3)]
    changed = graph.outputs[0].value.node.op.with_bodies(lambda body: Graph(body.inputs, body.inputs))
    assert [len(body.nodes) for body in changed.bodies] == [1, 1]


@ON_HOST
def test_a_branch_that_does_not_suit_the_shapes_fails_only_when_taken(name):
    assert lists(run(name, choice(2, 3), [np.array(True), *ints([1, 2])])) == [[[2, 3], [2, 3]]]
    with pytest.raises((InputError, ModelError), match="broadcast"):
        run(name, choice(2, 3), [np.array(False), *ints([1, 2])])
    with pytest.raises(ModelError, match=r"steered.*in its body"):
        infer(choice(3, 3))


def variable(variable_id, size=1):
    return Value(Node(variable_id, ReadValue(variable_id=variable_id, variable_type=I32, variable_shape=(size,))))


def assign(variable_id, value):
    return Node("assign", Assign(variable_id=variable_id), (value,))


@ON_HOST
def test_an_assign_is_first_seen_by_the_next_call(name):
    # A delay of two calls, in which `a` is assigned before it is read.
    x = parameter("x", I32, (1,))
    graph = Graph((Port("x", x),), (Port("y", variable("b")),), (assign("a", x), assign("b", variable("a"))))
    executable, state = device(name).compile(graph), {}
    assert [lists(executable.run(ints([n]), state)) for n in range(1, 5)] == [[[0]], [[0]], [[1]], [[2]]]
    assert lists(executable.run(ints([9]))) == [[0]]


@ON_HOST
def test_a_variable_grows_within_its_declared_shape(name):
    x = parameter("x", I32, (1,))
    seen = Value(Node("append", newest("Concat", axis=0), (variable("seen", Extent(0, 2)), x)))
    executable, state = device(name).compile(Graph((Port("x", x),), (Port("y", seen),), (assign("seen", seen),))), {}
    assert [lists(executable.run(ints([n]), state)) for n in range(3)] == [[[0]], [[0, 1]], [[0, 1, 2]]]
    with pytest.raises(InputError, match=r"'seen' is i32 \[0\.\.2\], but holds i32 \[3\]"):
        executable.run(ints([3]), state)


def test_a_sequence_takes_any_length_without_compiling_again():
    def case(steps, lengths):
        feeds = (
            normal(2, steps, 3),
            normal(2, 2, 4),
            given(lengths, I32),
            *(fixed(0.1 * np.ones(s), None) for s in sizes),
        )
        sample = Sample(*feeds, hidden_size=4, direction="bidirectional")
        return sample.case(RNNSequence, 5, DType.f32, dynamic=True)

    sizes = (2, 4, 3), (2, 4, 4), (2, 4)
    graph, inputs = case(5, [5, 2])
    executable = device("CPU").compile(graph)
    executable.run(inputs)
    kernels = len(executable.sources())
    for _, inputs in (case(9, [99, 0]), case(6, [-1, 3])):
        for got, wanted in zip(executable.run(inputs).outputs, run("REF", graph, inputs).outputs, strict=True):
            np.testing.assert_allclose(got, wanted, atol=1e-6)
    assert len(executable.sources()) == kernels


@pytest.mark.parametrize("name", ["REF", "CPU"])
def test_a_variable_lets_go_of_its_old_value_when_the_call_ends(name):
    x = parameter("x", I32, (3,))
    executable = device(name).compile(Graph((Port("x", x),), (Port("y", variable("a", 3)),), (assign("a", x),)))
    state = {}
    executable.run([ints(1, 2, 3)], state)
    old = weakref.ref(state["a"].latest)
    executable.run([ints(4, 5, 6)], state)
    assert old() is None
    assert state["a"].nbytes == 12
