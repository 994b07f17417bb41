"""Makes up the inputs that a caller left out, so that they are valid for the model and test it well."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from twinfer.runtime.analysis.shape_inference import infer
from twinfer.runtime.diff import sizes
from twinfer.runtime.diff.roles import InputRoles, Padding, pad_mask
from twinfer.runtime.diff.values import InputSampler, Style
from twinfer.runtime.dtypes import DType
from twinfer.runtime.errors import InputError, LimitError, ModelError
from twinfer.runtime.graph import Graph

MAX_ELEMENTS = 1 << 28
_SHAPES_TRIED = 3

Trial = Callable[[list[np.ndarray]], Sequence[np.ndarray]]
"""A trial runs the reference, and raises InputError if the model refuses the inputs."""


class Variation(NamedTuple):
    """A sweep asks for inputs near these sizes, with their masks padded on this side."""

    start: sizes.Start
    padding: Padding | None = None


class DrawnInputs(NamedTuple):
    inputs: list[np.ndarray]
    style: Style = Style.VARIED
    padding: Padding | None = None
    """Some mask was padded on this side."""


def generate(
    graph: Graph,
    given: Mapping[int, np.ndarray],
    shapes: Mapping[int, tuple[int, ...]],
    seed: int,
    trial: Trial | None = None,
) -> list[np.ndarray]:
    """Return all of the model's inputs. `given` and `shapes` go by position, and are already checked."""
    return draw_inputs(graph, given, shapes, seed, trial).inputs


def draw_inputs(
    graph: Graph,
    given: Mapping[int, np.ndarray],
    shapes: Mapping[int, tuple[int, ...]],
    seed: int,
    trial: Trial | None,
    variation: Variation | None = None,
) -> DrawnInputs:
    """Do as `generate` does, and say how the values were drawn."""
    if len(given) == len(graph.inputs):
        return DrawnInputs([given[n] for n in range(len(given))])
    if seed < 0:
        raise InputError(f"the seed is {seed}; it cannot be negative")
    fixed = {**shapes, **{n: array.shape for n, array in given.items()}}
    refusals: list[Exception] = []
    roles = InputRoles(graph)
    start, side = variation or (None, None)
    for chosen, sampler in itertools.islice(_find_shapes(graph, fixed, start, refusals), _SHAPES_TRIED):
        runnable = []
        masks = [n for n, port in enumerate(graph.inputs) if side and n not in given and sampler.is_mask(port)]
        for style in Style:
            inputs = [
                given[n] if n in given else sampler.draw(port, shape, style, np.random.default_rng([seed, n]))
                for n, (port, shape) in enumerate(zip(graph.inputs, chosen, strict=True))
            ]
            inputs = [pad_mask(array, side) if side and n in masks else array for n, array in enumerate(inputs)]
            is_padded = any(not inputs[n].all() for n in masks)
            drawn = DrawnInputs(roles.begin(inputs, given), style, side if is_padded else None)
            try:
                if trial is None or all(map(_is_telling, trial(drawn.inputs))):
                    return drawn
                runnable.append(drawn)
            except InputError as error:
                refusals.append(error)
            if len(runnable) == 2:  # constant inputs would prove even less
                break
        if runnable:
            return runnable[0]
    raise InputError(f"found no inputs that the model accepts; give inputs, or generate.shapes ({refusals[0]})")


def _find_shapes(
    graph: Graph, fixed: Mapping[int, tuple[int, ...]], start: sizes.Start | None, refusals: list[Exception]
) -> Iterator[tuple[sizes.Shapes, InputSampler]]:
    for shapes in sizes.candidates(graph, fixed, start):
        if (count := sum(math.prod(max(size, 1) for size in shape) for shape in shapes)) > MAX_ELEMENTS:
            raise LimitError(f"inputs of {count} elements would be generated; the limit is {MAX_ELEMENTS}")
        try:
            inferred = infer(graph, shapes)
        except (ModelError, InputError) as error:
            refusals.append(error)
        else:
            yield shapes, InputSampler(graph, inferred)


def _is_telling(output: np.ndarray) -> bool:
    return not DType.of(output).is_float or bool(np.isfinite(output).all())
