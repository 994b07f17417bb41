"""`torch.compile(backend="twinfer")`"""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

import twinfer


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def on_reference(function, **more):
    return torch.compile(function, backend="twinfer", options={"device": "REF"}, **more)


def test_dynamic_shapes_add_no_guard():
    def function(x):
        return torch.diagonal(x[1:, ::2], -1, -1, -2) * 2, x.cumprod(1), x.shape[0] + 1

    counts = []
    for backend in ("eager", "twinfer"):
        torch.compiler.reset()
        counter = CompileCounterWithBackend(backend)
        compiled = torch.compile(function, backend=counter, dynamic=True)
        for x in (torch.randn(5, 8), torch.randn(7, 11), torch.randn(12, 6), torch.randn(4, 5)):
            torch.testing.assert_close(compiled(x), function(x))
        counts.append(counter.frame_count)
    assert counts[0] == counts[1]


def test_numbers_may_change_between_calls():
    def function(x, shift, scale, eps):
        return F.layer_norm(x.roll(shift, 1) * scale, x.shape[1:], eps=eps) + shift

    compiled = on_reference(function, dynamic=True)
    for arguments in (
        (torch.randn(3, 4), 2, 0.5, 0.1),
        (torch.randn(2, 7).T, -3, 4.0, 0.1),
        (torch.randn(3, 4), 0, 4.0, 2.0),
    ):
        torch.testing.assert_close(compiled(*arguments), function(*arguments))


def test_writes_and_views_outlive_a_graph():
    def function(x):
        x[0] += 1
        row, y = x[1], x * 2
        column = y[:, 0]
        torch._dynamo.graph_break()
        row.zero_()
        column.neg_()
        return y, y + 1

    x = torch.randn(3, 4)
    twin = x.clone()
    torch.testing.assert_close((on_reference(function)(x), x), (function(twin), twin))


@pytest.mark.parametrize("freeze", [False, True])
def test_changed_weights_are_seen(freeze):
    network, x = torch.nn.Sequential(torch.nn.Conv2d(2, 3, 3), torch.nn.BatchNorm2d(3)).eval(), torch.randn(1, 2, 5, 5)
    compiled = torch.compile(network, backend="twinfer", options={"device": "REF", "freeze": freeze})
    with torch.no_grad():
        for _ in range(2):
            torch.testing.assert_close(compiled(x), network(x))
            network[0].weight.mul_(2)
            network[1].running_mean.add_(1)


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fused_encoder_layer(norm_first):
    layer = torch.nn.TransformerEncoderLayer(
        8, 2, 16, 0, "gelu" if norm_first else "relu", batch_first=True, norm_first=norm_first
    ).eval()
    x, padding, later = (
        torch.randn(2, 3, 8),
        torch.tensor([[0, 0, 1], [0, 0, 0]]).bool(),
        torch.ones(3, 3).triu(1).bool(),
    )
    compiled = on_reference(lambda *inputs: layer(*inputs))
    with torch.no_grad():
        for masks in ((), (None, padding), (later, padding)):
            torch.testing.assert_close(compiled(x, *masks), layer(x, *masks))


def test_asking_for_gradients_is_an_error():
    network, x = torch.nn.Linear(2, 3), torch.randn(2)
    y = on_reference(lambda x: network(x))(x)
    torch.testing.assert_close(y, network(x))
    with pytest.raises(twinfer.UnsupportedError, match="no gradients"):
        y.sum().backward()


@pytest.mark.parametrize("suppresses", [False, True])
def test_a_missing_operator_never_runs_eagerly(suppresses):
    with (
        torch._dynamo.config.patch(suppress_errors=suppresses),
        pytest.raises(twinfer.UnsupportedError, match=r"test_compile.py:\d+.*linalg_eigh"),
    ):
        on_reference(lambda x: torch.linalg.eigvalsh(x))(torch.eye(3))


def test_a_fallback_to_the_reference_is_reported():
    with (
        torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True),
        pytest.warns(UserWarning, match="in place of CPU"),
    ):
        assert torch.compile(lambda x: x.unique(), backend="twinfer")(torch.tensor([2, 1, 2])).tolist() == [1, 2]


@pytest.mark.parametrize(("options", "named"), [({"device": "TPU"}, "TPU"), ({"devise": "CPU"}, "devise")])
def test_a_bad_option_is_named(options, named):
    with pytest.raises(twinfer.InputError, match=named):
        torch.compile(lambda x: x + 1, backend="twinfer", options=options)(torch.ones(2))
