"""Runs a float model and its quantised form, and measures the error that each layer and each quantiser adds."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from twinfer.runtime.analysis.signature import Signature
from twinfer.runtime.devices.base import Progress
from twinfer.runtime.diff import Tolerance, compare
from twinfer.runtime.diff.figures import add_figures, holds_scores
from twinfer.runtime.errors import InputError
from twinfer.runtime.graph import Graph, Node, Port, Value
from twinfer.runtime.ops.elementwise.quantization import FakeQuantize
from twinfer.runtime.quantisation.pairing import Pair, pair_layers
from twinfer.runtime.quantisation.report import LayerError, OutputError, QuantisationReport, QuantiserError, Unpaired
from twinfer.runtime.quantisation.traces import ModelTrace, Segment, measure_error
from twinfer.runtime.traits import Trait

_UNBOUNDED = Tolerance(atol=sys.float_info.max)


def compare_quantised(
    original: Graph, quantised: Graph, inputs: Sequence[np.ndarray], progress: Progress | None = None
) -> QuantisationReport:
    """Compare two forms of one model on these inputs, which are in the order of the original's."""
    progress = progress or (lambda what, done, total: None)
    if _has_quantisers(original) and not _has_quantisers(quantised):
        raise InputError("only the first model has quantisers; give the float model first")
    positions = _match_ports(quantised.inputs, original.inputs)
    if len(positions) != len(original.inputs) or len(positions) != len(quantised.inputs):
        names = [", ".join(port.name for port in graph.inputs) for graph in (original, quantised)]
        raise InputError(f"the models have different inputs: the float one {names[0]}, the quantised one {names[1]}")
    signature = Signature.of(quantised)
    named = [(spec.name, inputs[positions[n]]) for n, spec in enumerate(signature.inputs)]
    converted = signature.arrange(signature.convert_inputs(named))
    progress("running both models", 0, 0)
    floats, trace = ModelTrace(original, inputs), ModelTrace(quantised, converted)
    counterparts = {port.value: original.inputs[positions[n]].value for n, port in enumerate(quantised.inputs)}
    pairs = pair_layers(floats, trace, counterparts)
    if not pairs:
        raise InputError("no layer of the quantised model could be paired; are they forms of one model?")
    for node, pair in pairs.items():
        counterparts.update(zip(node.outputs, pair.original.outputs, strict=True))
    fed = {value: floats.values[counterpart] for value, counterpart in counterparts.items()}
    layers = []
    for done, (node, pair) in enumerate(pairs.items()):
        progress("measuring layers", done, len(pairs))
        if node.dtypes[0].is_float and Trait.STATEFUL not in node.op.traits:
            layers.append(_measure_layer(trace, node, pair, fed))
    quantisers = [_measure_quantiser(trace, value, fed) for value in trace.quantisers]
    taken = {pair.original for pair in pairs.values()}
    outputs = list(_compare_outputs(floats, trace))
    return QuantisationReport(
        outputs,
        sorted(layers, key=lambda layer: -layer.own_error),
        sorted(quantisers, key=lambda quantiser: -quantiser.own_error),
        Unpaired([n.name for n in floats.layers if n not in taken], [n.name for n in trace.layers if n not in pairs]),
        list(_list_warnings(original, outputs)),
    )


def _has_quantisers(graph: Graph) -> bool:
    return any(Trait.QUANTISES in node.op.traits for node in graph.nodes)


def _match_ports(ports: Sequence[Port], others: Sequence[Port]) -> dict[int, int]:
    """Pair positions by name, and those left over in order if as many are left on each side."""
    names = {name: n for n, port in enumerate(others) for name in (*port.aliases, port.name)}
    found = {n: names[port.name] for n, port in enumerate(ports) if port.name in names}
    left = [n for n in range(len(ports)) if n not in found]
    others_left = [n for n in range(len(others)) if n not in found.values()]
    return found | dict(zip(left, others_left, strict=True)) if len(left) == len(others_left) else found


def _measure_layer(trace: ModelTrace, node: Node, pair: Pair, fed: Mapping[Value, np.ndarray]) -> LayerError:
    segment, right = Segment(trace, Value(node), fed), fed[Value(node)]
    result = segment.run()
    own = measure_error(result, right)
    accumulated = measure_error(trace.values[Value(node)], right)
    found = LayerError(node.name, pair.original.name, node.op.type_name, pair.by, own, accumulated)
    if not own:
        return found
    unquantised = segment.run(segment.quantised) if segment.quantised else result
    from_weights = measure_error(unquantised, right)
    shares = {}
    for value in segment.quantised:
        others = [other for other in segment.quantised if other != value]
        shares[trace.quantisers[value].name] = measure_error(segment.run(others) if others else result, unquantised)
    if shares and max(shares.values()) > from_weights:
        return replace(found, cause="activations", source=max(shares, key=shares.__getitem__))
    weights = segment.find_weights()
    return replace(found, cause="weights", source=weights.name) if weights else found


def _measure_quantiser(trace: ModelTrace, result: Value, fed: Mapping[Value, np.ndarray]) -> QuantiserError:
    node, segment = trace.quantisers[result], Segment(trace, result, fed)
    x = segment.run([result]).astype(np.float64)
    finite = x[np.isfinite(x)]
    seen = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    found = QuantiserError(node.name, measure_error(segment.run(), x), seen)
    if not isinstance(node.op, FakeQuantize) or not x.size:
        return found
    ends = [trace.values[value].astype(np.float64) for value in node.inputs[1:3]]
    low, high = np.minimum(*ends), np.maximum(*ends)
    slack = (high - low) / (node.op.levels - 1) / 2
    clipped = float(np.mean((x < low - slack) | (x > high + slack)))
    return replace(found, range=(float(low.min()), float(high.max())), clipped=clipped)


def _compare_outputs(floats: ModelTrace, trace: ModelTrace) -> Iterator[OutputError]:
    for position, counterpart in _match_ports(trace.graph.outputs, floats.graph.outputs).items():
        port = floats.graph.outputs[counterpart]
        actual, right = trace.values[trace.graph.outputs[position].value], floats.values[port.value]
        if actual.shape == right.shape:
            sides = port.value.dtype.cast(actual), right
            c = add_figures(compare(port.name, *sides, _UNBOUNDED), *sides, _UNBOUNDED, holds_scores(port))
            figures = c.relative_error, c.cosine, c.top1_agreement, c.top5_agreement, c.kl_divergence
            yield OutputError(port.name, *figures, int(np.sum(sides[0] != right)), right.size)


def _list_warnings(original: Graph, outputs: Sequence[OutputError]) -> Iterator[str]:
    compared = {output.output for output in outputs}
    if missing := [port.name for port in original.outputs if port.name not in compared]:
        yield f"the quantised model has no output of the name and shape of {', '.join(map(repr, missing))}"
    if original.sinks:
        yield "the model has state, and only its first call was compared"
