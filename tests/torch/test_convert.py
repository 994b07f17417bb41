"""Programs through `twinfer.convert` and `twinfer convert`, against eager PyTorch."""

import inspect
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim
from torch.utils import _pytree as pytree

import twinfer
from twinfer.runtime.devices.openvino_bridge import _import_openvino
from twinfer.runtime.pytorch.elements import to_array, to_tensor
from twinfer.runtime.pytorch.programs import export_module, translate_cut, translate_program
from twinfer.service.cli import main

ov = _import_openvino()


class Program(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def xml(tmp_path):
    return tmp_path / "model.xml"


def run(model, *inputs, state=None):
    return list(model({port.name: to_array(x) for port, x in zip(model.inputs, inputs, strict=True)}, state).values())


def check(xml, function, *calls, dynamic=None, device="REF"):
    """Convert for the first call's inputs, and compare on those of every call."""
    program = Program(function).eval()
    twinfer.convert(program, calls[0], xml, dynamic_shapes=dynamic and {"inputs": dynamic})
    ov.Core().read_model(xml)
    model = twinfer.load(xml, device)
    for inputs in calls:
        arrays = run(model, *inputs)
        with torch.no_grad():
            expected = pytree.tree_leaves(program(*(x.clone() for x in inputs)))
        for array, want in zip(arrays, map(torch.as_tensor, expected), strict=True):
            assert array.dtype == to_array(want).dtype
            torch.testing.assert_close(to_tensor(array, want.dtype), want, equal_nan=True)
    return model


def list_types(function, *inputs):
    return [node.op.type_name for node in translate_program(export_module(Program(function), inputs)).graph.nodes]


@pytest.mark.parametrize("device", ["REF", "CPU"])
@pytest.mark.parametrize(
    ("shape", "where"), [((3, 4), (1, 0, 1)), ((2, 3, 4), (-1, -1, -3)), ((3, 3), (5, 0, 1)), ((0, 3), ())]
)
def test_diagonals_keep_every_type(xml, shape, where, device):
    inputs = torch.randn(shape), torch.randint(-(2**60), 2**60, shape), torch.randn(shape) > 0
    check(xml, lambda *xs: [x.diagonal(*where) for x in xs], inputs, device=device)


def test_no_view_loses_that_a_tensor_is_complex(xml):
    def turn(x, z):
        first, second = z[None].squeeze(0).narrow(1, 1, 2).unbind(0)
        pairs = torch.view_as_complex(x.reshape(2, 3, 2))
        return pairs * first.type_as(pairs) + second.select(0, 1).conj(), z.mH.imag

    check(xml, turn, (torch.randn(2, 6), torch.randn(2, 4, 3, dtype=torch.complex64)), device="CPU")


def test_types_promote_as_in_pytorch(xml):
    def mix(whole, flags, half, scalar):
        return (
            whole / 2,
            whole + 2.5,
            flags + flags,
            flags * 3,
            half * 1e5 * 0.0,
            half + scalar,
            whole > 0.5,
            whole // -3,
            flags.sum(),
        )

    inputs = (
        torch.arange(-3, 3, dtype=torch.int32),
        torch.randn(6) > 0,
        torch.rand(6).half() / 9,
        torch.tensor(2.0).double(),
    )
    check(xml, mix, inputs)


def test_tiny_values_survive_log1p_and_expm1(xml):
    x = torch.tensor([1e-30, -1e-12, 1e-8, 3e-5, -0.3, 0.7])
    check(xml, lambda x: (x.log1p() / x, x.expm1() / x), (x,), device="CPU")


def test_nan_is_above_every_number(xml):
    x = torch.tensor([[1.0, math.nan, math.inf, -2.0], [0.0, -math.inf, 3.0, 3.0]])
    check(
        xml,
        lambda x: (*x.sort(stable=True), x.argmax(1), x.argmin(1), x.topk(1).values, x.median(1).values),
        (x,),
        device="CPU",
    )


def test_a_query_that_sees_no_key_gives_zeros(xml):
    mask = torch.tensor([[True, False, True], [False] * 3, [True] * 3])
    check(
        xml,
        lambda q, mask: F.scaled_dot_product_attention(q, q, q, mask),
        (torch.randn(1, 2, 3, 4), mask),
        device="CPU",
    )


def write_slices(x):
    y = x * 2
    row = y[1]
    y[:, 1::2] += 1
    y.T.diagonal().zero_()
    y.view(-1)[-1] = 7
    y[y > 2] = -1
    return row, y


def write_parts(x):
    z = torch.complex(x, -x)
    torch.view_as_real(z)[0, :, 1] = 5
    z.real.mul_(3)
    z[1].conj().add_(1j)
    return z


def change_shapes(x):
    y = x.clone()
    first, _ = y.chunk(2, 1)
    y.unsqueeze_(0).transpose_(1, 2)
    first.clamp_(min=0)
    return y, torch.add(x, 1, out=torch.empty(0)), x.long().add_(2).floor_divide_(2)


@pytest.mark.parametrize("function", [write_slices, write_parts, change_shapes])
def test_a_write_reaches_every_view(xml, function):
    check(xml, function, (torch.randn(3, 4),))


def test_a_changed_input_is_reported(xml):
    with pytest.warns(UserWarning, match="changes its input"):
        check(xml, lambda x: x.add_(1) * 2, (torch.randn(3),))


@pytest.mark.parametrize("is_decomposed", [False, True])
def test_a_changed_buffer_is_a_variable(xml, is_decomposed):
    norm, x, state = torch.nn.BatchNorm1d(3), torch.randn(5, 3), {}

    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = norm

        def forward(self, x):
            return self.norm(x) + self.norm.running_mean * self.norm.num_batches_tracked

    program = torch.export.export(Counter(), (x,))
    twinfer.convert(program.run_decompositions() if is_decomposed else program, None, xml)
    ov.Core().read_model(xml)
    model = twinfer.load(xml, "REF")
    for _ in range(3):
        np.testing.assert_allclose(run(model, x, state=state)[0], Counter()(x).detach(), 1e-5, 1e-6)


DYNAMIC = {
    "reshape": lambda x: x.reshape(x.shape[0] * x.shape[1], 2, -1).transpose(0, 1).flatten(1),
    "slices": lambda x: (x[1:, ::2], x[-1], x[:, : x.shape[1] // 2], torch.cat([x, x.flip(1)], 1).roll(2, 1)),
    "diagonal": lambda x: (x.diagonal(-1, 1, 0), x.tril(1), x[..., 0].diag_embed()),
    "sizes": lambda x: (
        x / x.shape[1] ** 0.5,
        torch.arange(x.shape[1]) * x.shape[0],
        x.new_ones(x.shape[0] + 1),
        x.shape[1],
    ),
    "reductions": lambda x: (x.var((0, 1, 2)), x.logsumexp(1), x.cumprod(1), x.softmax(1), *x.sort(1), x.argmax(0)),
    "images": lambda x: (
        F.interpolate(x.mT, scale_factor=3),
        F.max_pool2d(x, 2, ceil_mode=True),
        F.pad(x, (0, 0, 2, 1)),
    ),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True, scale=0.3) @ x.mT,
    "indexing": lambda x: (x[torch.arange(x.shape[0]), x.sum(2).argmax(1)], x[x > 0], x.repeat(1, 2, 1)),
    "fourier": lambda x: torch.fft.rfft(x, dim=1, norm="ortho").abs(),
}


@pytest.mark.parametrize("name", DYNAMIC)
def test_dynamic_sizes_stay_dynamic(xml, name):
    calls = [(torch.randn(*shape, 4),) for shape in ((4, 9), (7, 5), (3, 12))]
    model = check(xml, DYNAMIC[name], *calls, dynamic=({0: Dim.DYNAMIC, 1: Dim.DYNAMIC},))
    assert [isinstance(size, int) for size in model.inputs[0].shape] == [False, False, True]


def test_a_dynamic_size_takes_one_and_keeps_its_bounds(xml):
    length = Dim("length", max=6)
    calls = [(torch.randn(2 * n), torch.randn(n + 1)) for n in (3, 1, 6)]
    model = check(xml, lambda x, y: x.view(-1, 2).sum(1) + y[1:], *calls, dynamic=({0: 2 * length}, {0: length + 1}))
    with pytest.raises(twinfer.InputError, match="dimension 0 is 14"):
        run(model, torch.randn(14), torch.randn(8))


def test_a_condition_that_ir_cannot_check_is_reported(xml):
    with pytest.warns(UserWarning, match=r"right only if \(inputs\[0\].shape\[0\] % 2\) == 0, which"):
        check(xml, lambda x: x if x.shape[0] % 2 else -x, (torch.randn(4),), dynamic=({0: Dim.DYNAMIC},))


def test_sizes_may_depend_on_the_data(xml):
    def select(x):
        count = (x > 0).sum().item()
        return x.nonzero(), x[x > 0].sum() + count, torch.ones(count), x.round().unique(return_counts=True)

    check(xml, select, (torch.randn(7),), (torch.zeros(7),), device="CPU")


def test_branches_and_loops(xml):
    def steer(x):
        y = torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x * x.shape[0], (x,))
        with torch.no_grad():
            return torch.while_loop(lambda n, y: n < 3, lambda n, y: (n + 1, y * 2 + x), (torch.tensor(0), y))

    check(xml, steer, (torch.rand(3),), (-torch.rand(5),), dynamic=({0: Dim.DYNAMIC},))


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.nn.LSTM(3, 4, num_layers=2, bidirectional=True, batch_first=True),
        lambda: torch.nn.GRU(3, 4, bidirectional=True),
        lambda: torch.nn.RNN(3, 4, nonlinearity="relu", bias=False),
    ],
)
def test_recurrent_layers_stay_whole(xml, make):
    network, x = make(), torch.randn(2, 5, 3)
    check(xml, network, (x,), device="CPU")
    assert sum(name.endswith("Sequence") for name in list_types(network, x)) == network.num_layers


def test_outputs_may_repeat_or_be_inputs(xml):
    model = check(
        xml, lambda x, unused: {"same": x, "again": x, "fixed": torch.ones(2)}, (torch.randn(2), torch.randn(1))
    )
    assert [port.name for port in model.outputs] == ["same", "again", "fixed"]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_weights_keep_their_type(xml, dtype):
    check(xml, torch.nn.Linear(64, 32, bias=False, dtype=dtype), (torch.eye(64, dtype=dtype)[:2],))
    assert xml.with_suffix(".bin").stat().st_size == 64 * 32 * dtype.itemsize


def test_heavy_operators_stay_whole():
    layers = (
        torch.nn.Conv2d(4, 4, 3, groups=2),
        torch.nn.BatchNorm2d(4),
        torch.nn.Upsample(scale_factor=2, mode="bilinear"),
        torch.nn.LayerNorm(8),
    )
    types = list_types(torch.nn.Sequential(*layers).eval(), torch.randn(1, 4, 6, 6))
    assert [name for name in types if name != "Constant"] == [
        "Parameter",
        "GroupConvolution",
        "Add",
        "Interpolate",
        "MVN",
        "Multiply",
        "Add",
    ]
    assert list_types(lambda x: F.scaled_dot_product_attention(x, x, x), torch.randn(1, 2, 3, 4))[1:] == [
        "ScaledDotProductAttention"
    ]


@pytest.mark.parametrize("groups", [1, 2])
def test_a_batch_norm_folds_into_its_convolution(xml, groups):
    network = torch.nn.Sequential(torch.nn.Conv2d(4, 6, 3, groups=groups), torch.nn.BatchNorm2d(6))
    for tensor in network[1].state_dict().values():
        tensor.copy_(torch.rand(tensor.shape) + 0.5)
    check(xml, network, (torch.randn(2, 4, 5, 5),))


@pytest.mark.parametrize(
    ("function", "operator"), [(torch.linalg.eigvalsh, "linalg_eigh"), (torch.rand_like, "rand_like")]
)
def test_a_missing_operator_is_named_with_its_line(xml, function, operator):
    class Lacking(torch.nn.Module):
        def forward(self, x):
            return function(x + 1)

    line = inspect.getsourcelines(Lacking.forward)[1] + 1
    with pytest.raises(twinfer.UnsupportedError, match=rf"test_convert.py:{line}\).*{operator}"):
        twinfer.convert(Lacking(), (torch.eye(3),), xml)
    assert not xml.exists()


def test_a_cut_has_ports_named_as_its_nodes():
    program = export_module(
        torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Linear(3, 2), torch.nn.ReLU()), torch.randn(3)
    )
    cut = translate_cut(program, [node for node in program.graph.nodes if node.name == "linear"])
    assert [port.name for port in (*cut.graph.inputs, *cut.graph.outputs)] == ["tanh", "linear"]
    layer = cut.graph.outputs[0].value.node
    assert layer.name.startswith("linear/aten.linear/")
    assert cut.sources[layer.name].operator == "aten.linear.default"


def command(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    return stop.value.code


def test_the_command_converts_a_saved_program(xml, tmp_path):
    network = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Unflatten(1, (2, 3)), torch.nn.Flatten(0, 1))
    torch.export.save(export_module(network, torch.randn(2, 4), ({0: Dim("batch")},)), tmp_path / "program.pt2")
    assert command("convert", tmp_path / "program.pt2", "-o", xml) == 0
    for x in (torch.randn(1, 4), torch.randn(5, 4), torch.randn(0, 4)):
        np.testing.assert_allclose(run(twinfer.load(xml), x)[0], network(x).detach(), 1e-5, 1e-6)


def test_the_command_names_a_file_that_is_no_program(xml, tmp_path, capsys):
    torch.save({"weight": torch.ones(2)}, tmp_path / "weights.pt2")
    assert command("convert", tmp_path / "weights.pt2", "-o", xml) == 2
    assert "torch.export.save" in capsys.readouterr().err
