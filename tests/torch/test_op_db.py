"""A sample of PyTorch's own operator samples. `make test-torch` runs them all, with sweep.py."""

import functools
import warnings

import op_samples
import pytest

ON_CPU = functools.partial(op_samples.run_twinfer, "CPU")
SAMPLE = {
    "f32": [
        *("addmm", "as_strided", "cummax", "div.floor_rounding", "fft.irfft2", "index_put", "lgamma", "linalg.det"),
        *("median", "nn.functional.avg_pool2d", "nn.functional.conv_transpose2d", "nn.functional.embedding_bag"),
        *("nn.functional.group_norm", "nn.functional.interpolate.bicubic", "nn.functional.max_pool2d"),
        *("nn.functional.scaled_dot_product_attention", "scatter_reduce.mean", "special.bessel_y1", "unfold"),
    ],
    "i64": ["cumprod", "gcd", "pow", "remainder", "searchsorted", "topk", "unique_consecutive"],
    "bool": ["__getitem__", "add", "amax", "masked_scatter", "sort"],
    "complex64": ["acos", "diagonal_scatter", "fft.hfft", "matmul", "pow", "std_mean", "unbind"],
}


def judge(*arguments):
    with warnings.catch_warnings(action="ignore"):
        outcome, _, reason = op_samples.judge(*arguments, most=2)
    return outcome, reason


@pytest.mark.parametrize(("name", "key"), [(name, key) for key, names in SAMPLE.items() for name in names])
def test_an_entry_gives_eagers_results(name, key):
    assert judge(name, key, ON_CPU) == (op_samples.PASS, "")


def test_an_entry_that_we_lack_is_refused_by_name():
    outcome, reason = judge("lu_unpack", "f32", ON_CPU)
    assert outcome == op_samples.REFUSED
    assert "aten.lu_unpack" in reason


@pytest.mark.parametrize("damage", [lambda y: y * y.dtype.type(1.001), lambda y: y[None], lambda y: y.astype("f8")])
def test_the_comparison_sees_a_wrong_result(damage):
    assert judge("tanh", "f32", lambda *given: [damage(y) for y in ON_CPU(*given)])[0] == op_samples.WRONG
