"""Runs the samples of one entry of PyTorch's `op_db` through a converter, and compares the results with eager's."""

import copy
import functools
import tempfile
import traceback
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from torch.testing._internal import common_methods_invocations
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo
from torch.utils import _pytree as pytree

import twinfer
from twinfer.runtime.devices.openvino_bridge import _import_openvino
from twinfer.runtime.dtypes import DType
from twinfer.runtime.pytorch.elements import to_array, to_tensor
from twinfer.runtime.pytorch.sources import MissingOperatorError

ov = _import_openvino()

TYPES = {"f32": torch.float32, "i64": torch.int64, "bool": torch.bool, "complex64": torch.complex64}
ENTRIES = {
    ".".join(filter(None, (entry.name, entry.variant_test_name))): entry for entry in common_methods_invocations.op_db
}
PASS, REFUSED, FAILED, WRONG, UNEXPORTED = "pass", "refused", "failed", "wrong", "not exported"

RANDOM = (
    *("bernoulli", "cauchy", "exponential", "geometric", "log_normal", "multinomial", "normal", "uniform"),
    *("rand_like", "randint", "randint_like", "randn", "randn_like"),
    *(f"nn.functional.{name}" for name in ("dropout", "dropout2d", "dropout3d", "alpha_dropout", "rrelu")),
    *(f"nn.functional.{name}" for name in ("feature_alpha_dropout.with_train", "fractional_max_pool2d")),
    "nn.functional.fractional_max_pool3d",
)
SPARSE = ("sparse", "to_sparse")
FACTORISATIONS = (
    *("cholesky", "geqrf", "lu", "pca_lowrank", "pinverse", "qr", "svd", "svd_lowrank"),
    *(f"linalg.{name}" for name in ("cholesky", "cholesky_ex", "eig", "eigh", "eigvals", "eigvalsh", "ldl_factor")),
    *(f"linalg.{name}" for name in ("ldl_factor_ex", "lstsq", "lu", "lu_factor", "lu_factor_ex", "matrix_rank")),
    *(f"linalg.{name}" for name in ("pinv", "qr", "svd", "svdvals")),
)
UNINITIALISED = ("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided")
"""Only the shapes and the types of their results are compared."""
ANY_OF_EQUALS = ("topk", "kthvalue", "mode")
"""PyTorch does not say which of several equal elements these name, so an index is judged by what it points to."""
SORTS = ("sort", "argsort")
"""Nor does it say how these order equal elements unless they are stable. The stable order is what is expected."""


class Case(NamedTuple):
    arguments: tuple
    """These are the input, the other arguments, and the keyword arguments."""
    expected: list


class Samples(torch.nn.Module):
    """Calls an operator once for each case. The cases' tensors are the inputs, and the rest is fixed."""

    def __init__(self, entry, cases):
        super().__init__()
        self.entry = entry
        self.leaves, self.tree = pytree.tree_flatten([case.arguments for case in cases], is_leaf=is_size)

    def list_inputs(self):
        return tuple(copy.deepcopy(x) for x in self.leaves if isinstance(x, torch.Tensor))

    def forward(self, *tensors):
        given = iter(tensors)
        leaves = [next(given) if isinstance(x, torch.Tensor) else x for x in self.leaves]
        return tuple(y for arguments in pytree.tree_unflatten(leaves, self.tree) for y in call(self.entry, arguments))


def is_size(x):
    return isinstance(x, torch.Size)


def call(entry, arguments):
    first, args, kwargs = arguments
    # Some entries seed the generator around the call, which export cannot trace.
    with mock.patch.object(common_methods_invocations, "wrapper_set_seed", lambda op, *a, **k: op(*a, **k)):
        return [y for y in pytree.tree_leaves(entry.op(first, *args, **kwargs)) if y is not None]


def make_stable(entry, first, args, kwargs):
    if entry.name not in SORTS:
        return first, args, kwargs
    return first, (), dict(zip(("dim", "descending"), args, strict=False)) | kwargs | {"stable": True}


def is_left_out(name):
    return any(name == each or name.startswith(f"{each}.") for each in (*RANDOM, *SPARSE, *FACTORISATIONS))


def list_pairs():
    """Return each entry that counts, with each of the types that it takes on a CPU."""
    pairs = [
        (name, key) for key, dtype in TYPES.items() for name, e in ENTRIES.items() if e.supports_dtype(dtype, "cpu")
    ]
    return [(name, key) for name, key in pairs if not is_left_out(name)]


def list_cases(entry, dtype, most):
    """Return at most so many cases, evenly spread over the entry's samples. Those with dropout are random."""
    torch.manual_seed(0)
    samples = [s for s in entry.sample_inputs("cpu", dtype) if not s.kwargs.get("dropout_p")]
    if most and len(samples) > most:
        samples = [samples[(2 * n + 1) * len(samples) // (2 * most)] for n in range(most)]
    cases = []
    for sample in samples:
        arguments = (sample.input, sample.args, sample.kwargs)
        arguments = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, arguments, is_leaf=is_size)
        if any(x.layout is not torch.strided for x in pytree.tree_leaves(arguments) if isinstance(x, torch.Tensor)):
            continue
        try:
            cases.append(Case(arguments, call(entry, make_stable(entry, *copy.deepcopy(arguments)))))
        except Exception:
            continue  # eager does not take it either
    return [case for case in cases if case.expected]


@functools.cache
def get_core():
    return ov.Core()


def run_twinfer(device, program, module):
    with tempfile.TemporaryDirectory() as folder:
        xml = Path(folder, "model.xml")
        twinfer.convert(program, None, xml)
        get_core().read_model(xml)
        model = twinfer.load(xml, device)
        inputs = zip(model.inputs, module.list_inputs(), strict=True)
        return list(model({port.name: to_array(x) for port, x in inputs}).values())


class InPairs(torch.nn.Module):
    """OpenVINO's converter takes no complex example, and needs at least one."""

    def __init__(self, module):
        super().__init__()
        self.module, self.are_complex = module, [x.is_complex() for x in module.list_inputs()]

    def list_inputs(self):
        given = self.module.list_inputs()
        return (*(torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in given), torch.zeros(1))

    def forward(self, *tensors):
        pairs = zip(tensors[:-1], self.are_complex, strict=True)
        results = self.module(*(torch.view_as_complex(x) if is_complex else x for x, is_complex in pairs))
        return tuple(torch.view_as_real(y.resolve_conj()) if y.is_complex() else y for y in map(as_tensor, results))


def run_openvino(program, module):
    """Convert as OpenVINO's users do, from the module, examples and fixed shapes, and run on its CPU plugin in f32."""
    module = InPairs(module)
    inputs = module.list_inputs()
    try:
        model = ov.convert_model(module, example_input=inputs, input=[ov.PartialShape(list(x.shape)) for x in inputs])
    except Exception as error:
        raise twinfer.UnsupportedError(str(error)[-300:]) from error
    options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    request = get_core().compile_model(model, "CPU", options).create_infer_request()
    for n, (_, x) in enumerate(zip(model.inputs, module.list_inputs(), strict=True)):
        request.set_input_tensor(n, ov.Tensor(to_array(x).copy()))
    request.infer()
    # OpenVINO hands out the bits of bf16 as if they were f16.
    return [
        y.data.copy().view(DType.bf16.numpy if y.element_type == ov.Type.bf16 else y.data.dtype)
        for y in request.output_tensors
    ]


def judge(name, key, run, most=None):
    """Return an entry's outcome in a type, how many samples were tried, and what went amiss."""
    entry = ENTRIES[name]
    cases = list_cases(entry, TYPES[key], most)
    outcomes = try_together(entry, cases, run) if cases else []
    for kind in (WRONG, FAILED, REFUSED, PASS, UNEXPORTED):
        if reasons := [reason for outcome, reason in outcomes if outcome == kind]:
            return kind, sum(outcome != UNEXPORTED for outcome, _ in outcomes), reasons[0]
    return UNEXPORTED, 0, "eager takes no sample"


def try_together(entry, cases, run):
    """Cases share one program, since exporting is slow. If it gives no results, its halves are tried.

    So a sample that twinfer refuses cannot hide a wrong one. OpenVINO, which refuses many, is spared that search.
    """
    module = Samples(entry, cases)
    try:
        program = torch.export.export(module, module.list_inputs(), strict=False)
    except Exception as error:
        outcome = UNEXPORTED, f"{type(error).__name__}: {error}"[:200]
    else:
        try:
            results = run(program, module)
        except twinfer.UnsupportedError as error:
            is_fault = isinstance(error, MissingOperatorError) and error.__cause__ is not None
            outcome = REFUSED, describe(error.__cause__) if is_fault else str(error)
        except Exception as error:
            outcome = FAILED, describe(error)
        else:
            if len(results) != sum(len(case.expected) for case in cases):
                return [(WRONG, f"it gives {len(results)} outputs")] * len(cases)
            rest = iter(results)
            return [compare(entry, case, [next(rest) for _ in case.expected]) for case in cases]
    if len(cases) == 1 or (run is run_openvino and outcome[0] != UNEXPORTED):
        return [outcome] * len(cases)
    half = len(cases) // 2
    return try_together(entry, cases[:half], run) + try_together(entry, cases[half:], run)


def describe(error):
    frames = [f"{Path(frame.filename).name}:{frame.lineno}" for frame in traceback.extract_tb(error.__traceback__)]
    ours = [frame for frame in frames if not frame.startswith(("_", "tracer"))]
    return f"{type(error).__name__}: {str(error)[:400]} [{' '.join(ours[-7:])}]"


def compare(entry, case, arrays):
    expected = [as_tensor(y) for y in case.expected]
    for want, array in zip(expected, arrays, strict=True):
        plain = to_array(want)
        if (array.shape, array.dtype) != (plain.shape, plain.dtype):
            return WRONG, f"{array.dtype}{array.shape} for {plain.dtype}{plain.shape}, on {summarise(case)}"
    results = [to_tensor(array, want.dtype) for want, array in zip(expected, arrays, strict=True)]
    if entry.name in UNINITIALISED:
        return PASS, ""
    if entry.name in ANY_OF_EQUALS and points_to_values(entry, case, *results):
        results, expected = results[:1], expected[:1]
    for n, (got, want) in enumerate(zip(results, expected, strict=True)):
        is_far = ~is_close(entry, got, want)
        if is_far.any() and (exact := compute_in_double(entry, case)):
            is_far &= ~is_close(entry, got, exact[n].to(want.dtype))
        if is_far.any():
            return (
                WRONG,
                f"output {n} has {got[is_far][:3].tolist()} for {want[is_far][:3].tolist()}, on {summarise(case)}",
            )
    return PASS, ""


def as_tensor(y):
    return y if isinstance(y, torch.Tensor) else torch.from_numpy(np.array(y))


def is_close(entry, got, want):
    """A sum loses digits in proportion to its largest terms, which an elementwise function has no excuse to do."""
    if not (want.is_floating_point() or want.is_complex()):
        return got == want
    dtype = torch.complex128 if want.is_complex() else torch.float64
    got, want = got.to(dtype), want.to(dtype)
    sums = want.numel() and not isinstance(entry, UnaryUfuncInfo | BinaryUfuncInfo)
    largest = float(want.abs().nan_to_num(0, 0).max()) if sums else 0
    return torch.isclose(got, want, rtol=1e-4, atol=1e-5 + 1e-6 * largest, equal_nan=True)


def compute_in_double(entry, case):
    """Return eager's results in double precision, which count too where its single ones have lost digits."""

    def widen(x):
        return x.to({torch.float32: torch.float64, torch.complex64: torch.complex128}.get(x.dtype, x.dtype), copy=True)

    try:
        results = call(entry, pytree.tree_map_only(torch.Tensor, widen, case.arguments, is_leaf=is_size))
    except RuntimeError:
        return None
    return [as_tensor(y) for y in results]


def points_to_values(entry, case, values, places):
    x, args, kwargs = case.arguments
    dim = kwargs.get("dim", (*args, -1, -1)[0 if entry.name == "mode" else 1])
    if places.ndim < x.ndim:
        values, places = values.unsqueeze(dim), places.unsqueeze(dim)
    is_distinct = places.ndim == 0 or bool(places.sort(dim).values.diff(dim=dim).all())
    return is_distinct and torch.equal(x.gather(dim, places), values)


def summarise(case):
    shown = pytree.tree_map_only(torch.Tensor, lambda x: list(x.shape) or x.item(), case.arguments, is_leaf=is_size)
    return str(shown)[:250]
