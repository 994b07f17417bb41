"""The passes that a graph goes through before a device runs it, in order."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from twinfer.runtime.errors import InputError
from twinfer.runtime.graph import ControlFlowOp, Graph, Node, Value
from twinfer.runtime.passes.attention import fuse_attention
from twinfer.runtime.passes.coercion import coerce_operands
from twinfer.runtime.passes.decompression import widen_decompression
from twinfer.runtime.passes.deferral import defer_initial_values
from twinfer.runtime.passes.folding import fold_constants
from twinfer.runtime.passes.int8.lowering import lower_int8
from twinfer.runtime.passes.narrowing import narrow_weights
from twinfer.runtime.passes.paging import page_caches
from twinfer.runtime.passes.precision import reduce_precision
from twinfer.runtime.passes.projections import merge_projections
from twinfer.runtime.passes.recurrence import lower_sequences

SKIP_VARIABLE = "TWINFER_SKIP_PASSES"
COERCE, INT8, PAGE, FUSE = "coerce", "int8", "page", "fuse"


@dataclass(frozen=True)
class Capabilities:
    """What decides the passes that a device gets. The defaults are REF's."""

    compiles: bool = False
    multiplies_bytes: bool = False
    prefers_wide_products: bool = False
    has_lockstep: bool = False
    attention_precisions: tuple[str, ...] = ()
    prefers_narrow_weights: bool = False
    widest_attention_head: int | None = None


class Pass(NamedTuple):
    name: str
    rewrite: Callable[[Graph], Graph]
    applies: bool


def list_passes(capabilities: Capabilities, precision: str | None) -> list[Pass]:
    """Return every pass in order, each with whether this device gets it at this precision."""
    always_fuses = (precision or "f32") in capabilities.attention_precisions
    return [
        Pass(COERCE, _with_bodies(coerce_operands), True),
        Pass("decompress", _with_bodies(widen_decompression), True),
        Pass(INT8, lower_int8, capabilities.multiplies_bytes),
        Pass("round", _with_bodies(partial(reduce_precision, precision=precision)), precision not in (None, "f32")),
        Pass("fold", _with_bodies(fold_constants), capabilities.compiles),
        Pass("narrow", narrow_weights, capabilities.prefers_narrow_weights and precision in (None, "f32")),
        Pass("recur", _with_bodies(lower_sequences), capabilities.has_lockstep),
        Pass("defer", defer_initial_values, capabilities.compiles),
        Pass("merge", _with_bodies(merge_projections), capabilities.prefers_wide_products),
        Pass(
            "attend",
            partial(fuse_attention, always=always_fuses, widest_head=capabilities.widest_attention_head),
            capabilities.compiles,
        ),
        Pass(PAGE, page_caches, capabilities.compiles),
    ]


def trace_passes(
    graph: Graph, capabilities: Capabilities, precision: str | None, skipped: Collection[str] = ()
) -> Iterator[tuple[str, Graph]]:
    """Yield the name of each pass that runs, with the graph after it."""
    for name, rewrite, applies in list_passes(capabilities, precision):
        if applies and name not in skipped:
            graph = rewrite(graph)
            yield name, graph


def run_passes(graph: Graph, capabilities: Capabilities, precision: str | None, skipped: Collection[str] = ()) -> Graph:
    lowered = graph
    for _, after in trace_passes(graph, capabilities, precision, skipped):
        lowered = after
    return lowered


def read_skipped_passes() -> frozenset[str]:
    """Return the passes that the user has switched off in the environment."""
    return check_pass_names(os.environ.get(SKIP_VARIABLE, "").replace(",", " ").split(), SKIP_VARIABLE)


def check_pass_names(names: Collection[str], origin: str) -> frozenset[str]:
    """Return the names in lower case. Fusion is among the choices, though codegen does it."""
    known = [*(each.name for each in list_passes(Capabilities(), None)), FUSE]
    if unknown := [name for name in names if name.lower() not in known]:
        raise InputError(f"{origin} names no pass {unknown[0]!r}; the passes are {', '.join(known)}")
    if COERCE in map(str.lower, names):
        raise InputError(f"{origin} names the pass {COERCE!r}, which cannot be skipped: kernels need its conversions")
    return frozenset(map(str.lower, names))


def _with_bodies(rewrite: Callable[[Graph], Graph]) -> Callable[[Graph], Graph]:
    """Extend a pass to the graphs inside control flow, which it rewrites first."""

    def rule(node: Node, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        if not isinstance(node.op, ControlFlowOp):
            return None
        return replace(node, op=node.op.with_bodies(rewrite_all), inputs=inputs).outputs

    def rewrite_all(graph: Graph) -> Graph:
        has_bodies = any(isinstance(node.op, ControlFlowOp) for node in graph.nodes)
        return rewrite(graph.rewritten(rule) if has_bodies else graph)

    return rewrite_all
