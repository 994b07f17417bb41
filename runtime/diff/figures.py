"""The figures that people judge an output by, beyond the size of its error."""

from __future__ import annotations

import re
from dataclasses import replace

import numpy as np
import scipy

from twinfer.runtime.diff.bounds import Bound
from twinfer.runtime.diff.compare import Comparison
from twinfer.runtime.diff.deviation import Deviation, rms
from twinfer.runtime.diff.pattern import locate_errors
from twinfer.runtime.dtypes import DType
from twinfer.runtime.graph import Node, Port
from twinfer.runtime.ops.elementwise.conversion import Convert
from twinfer.runtime.ops.reduction.softmax import LogSoftmax, Softmax
from twinfer.runtime.traits import Trait

_TOP = 5
_SCORE_NAME = re.compile("logit|score|prob", re.IGNORECASE)
_HIGHEST_SCORE_RANK = 3


def holds_scores(port: Port) -> bool:
    """Tell whether an output ranks classes or tokens: by its name, or as the result of a softmax or a linear head."""
    if any(_SCORE_NAME.search(name) for name in (port.name, *port.aliases)):
        return True
    node = _skip_views(port.value.node)
    if Trait.ADDS in node.op.traits:  # a bias
        return any(Trait.PRODUCT in _skip_views(value.node).op.traits for value in node.inputs)
    return Trait.PRODUCT in node.op.traits or isinstance(node.op, Softmax | LogSoftmax)


def _skip_views(node: Node) -> Node:
    while node.inputs and (Trait.REARRANGES in node.op.traits or isinstance(node.op, Convert)):
        node = node.inputs[0].node
    return node


def add_figures(
    comparison: Comparison, actual: np.ndarray, expected: np.ndarray, bound: Bound, is_scores: bool
) -> Comparison:
    """Return the comparison with where its errors lie, its cosine, and for scores top-k agreement and KL."""
    if comparison.disagreement:
        return comparison
    if not comparison.match:
        comparison = replace(comparison, where=locate_errors(actual, expected, bound))
    if not DType.of(expected).is_float or comparison.relative_error is None:
        return comparison
    deviation = Deviation(actual, expected)
    got, want = deviation.actual, deviation.expected
    comparison = replace(comparison, cosine=_measure_cosine(got[deviation.ordinary], want[deviation.ordinary]))
    can_rank = want.shape[1] > 1 and all((np.isfinite(side.max(1))).all() for side in (got, want))
    if not is_scores or not can_rank or expected.ndim > _HIGHEST_SCORE_RANK:
        return comparison
    return replace(
        comparison,
        top1_agreement=_measure_agreement(got, want, 1),
        top5_agreement=_measure_agreement(got, want, _TOP) if want.shape[1] > _TOP else None,
        kl_divergence=measure_divergence(got, want),
    )


def _measure_cosine(got: np.ndarray, want: np.ndarray) -> float | None:
    if want.size < 2 or not got.any() or not want.any():
        return None
    return float(np.clip(np.mean((got / rms(got)) * (want / rms(want))), -1, 1))


def _measure_agreement(got: np.ndarray, want: np.ndarray, count: int) -> float:
    """Return the share of the device's best entries that are among the expected best, where ties count."""
    chosen = np.argpartition(got, -count, 1)[:, -count:]
    least = np.partition(want, -count, 1)[:, -count, None]
    return float(np.mean(np.take_along_axis(want, chosen, 1) >= least))


def measure_divergence(got: np.ndarray, want: np.ndarray) -> float | None:
    """Return the mean KL divergence of rows of logits, or of probabilities. It is None where it is infinite."""
    with np.errstate(all="ignore"):
        if (want >= 0).all() and np.allclose(want.sum(1), 1, atol=1e-2):
            got, want = np.log(np.maximum(got, np.finfo(np.float32).tiny)), np.log(want)
        log_got, log_want = scipy.special.log_softmax(got, 1), scipy.special.log_softmax(want, 1)
        terms = np.where(np.isneginf(log_want), 0, np.exp(log_want) * (log_want - log_got))
        divergence = float(terms.sum(1).mean())
    return max(divergence, 0.0) if np.isfinite(divergence) else None
