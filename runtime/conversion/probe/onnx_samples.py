"""ONNX's own samples of its operators, from its conformance tests."""

from __future__ import annotations

import warnings
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

from twinfer.runtime.conversion.probe.samples import Sample, WrittenSample
from twinfer.runtime.dtypes import DType


@cache
def _collect() -> dict[str, Any]:
    """Return the samples of one node whose inputs and outputs are all tensors of NumPy's own types."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        cases = collect_testcases(None)
    return {
        case.name.removeprefix("test_"): case
        for case in cases
        if len(case.model.graph.node) == 1
        and "_expanded" not in case.name
        and all(_is_plain(value) for side in case.data_sets[0] for value in side)
    }


def _is_plain(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.isbuiltin == 1 and value.dtype.kind in "biuf"


def list_samples() -> list[Sample]:
    def find_type(case: Any) -> str:
        inputs, outputs = case.data_sets[0]
        return DType.of(np.asarray([*inputs, *outputs][0])).name

    return [Sample(name, case.model.graph.node[0].op_type, find_type(case)) for name, case in _collect().items()]


def write_sample(sample: Sample, seed: int, path: Path) -> WrittenSample:
    """Save a sample as ONNX has it. Its values are fixed, so the seed has no part in them."""
    case = _collect()[sample.name]
    onnx.save_model(case.model, path)
    inputs, outputs = ([*map(np.asarray, side)] for side in case.data_sets[0])
    is_elementwise = 0 < len(inputs) < 3 and all(x.dtype == inputs[0].dtype for x in inputs)
    return WrittenSample(inputs, (), is_elementwise and inputs[0].shape == outputs[0].shape)
