"""Elementary functions of integers are right over the whole of each type, with doubles and without."""

import functools
import math

import numpy as np
import pytest
from building import layer, model
from gpus import as_device, open_altered
from running import device, run

from twinfer.runtime.boundary import parameter
from twinfer.runtime.dtypes import DType

FUNCTIONS = [
    "Exp",
    "Log",
    "Sin",
    "Cos",
    "Tan",
    "Asin",
    "Acos",
    "Atan",
    "Sinh",
    "Cosh",
    "Tanh",
    "Asinh",
    "Acosh",
    "Erf",
    "Sigmoid",
]
NEAR_POLES = [11, 344, 52174, 573204, 42781604, 122925461]
"""These lie nearer to a pole of the tangent than most smaller integers do."""
STEPS = [math.floor(f(k + 0.5)) + side for f in (math.exp, math.sinh) for k in range(30) for side in (0, 1)]


@functools.cache
def without_f64():
    return as_device(open_altered(has_f64=False))


@pytest.mark.parametrize(
    "dtype",
    [DType.i64, *(pytest.param(t, marks=pytest.mark.sweep) for t in (DType.i8, DType.i32, DType.u32, DType.u64))],
)
@pytest.mark.parametrize("open_device", [functools.partial(device, "CPU"), without_f64], ids=["CPU", "GPU without f64"])
def test_they_agree_with_the_reference(open_device, dtype):
    low, high = dtype.limits
    # Above 36, e ** n needs more bits than an f64 has, and libraries differ in the last one.
    sizes = [*range(30), *range(46, 60), *NEAR_POLES, *STEPS, high, -low]
    values = [n for size in sizes for n in (size, -size) if low <= n <= high]
    drawn = np.random.default_rng(0).integers(low, high, 500, dtype.numpy)
    inputs = [np.concatenate([np.array(values, dtype.numpy), drawn])]
    x = parameter("x", dtype, inputs[0].shape)
    graph = model([x], *(layer(name, x) for name in FUNCTIONS))
    outcome = open_device().compile(graph).run(inputs)
    assert outcome.fallback_layers == 0
    for name, actual, expected in zip(FUNCTIONS, outcome.outputs, run("REF", graph, inputs).outputs, strict=True):
        np.testing.assert_array_equal(actual, expected, name)
