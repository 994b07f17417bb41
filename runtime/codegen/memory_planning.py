"""Shares scratch blocks among the intermediate tensors of a program."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from twinfer.kernels.ir.evaluate import evaluate
from twinfer.kernels.ir.expr import Expr
from twinfer.runtime.codegen.layout import KernelStep
from twinfer.runtime.lowering.tensors import Input, Tensor, Weight


def share_blocks(work: Sequence[KernelStep], outputs: set[Tensor], known: dict[Expr, Any]) -> list[list[Tensor]]:
    """Sort the intermediate tensors into blocks, so that those in one block are never alive together."""
    last_step = {
        x: n
        for n, step in enumerate(work)
        for x in step.tensors
        if x not in outputs and not isinstance(x, Input | Weight)
    }
    blocks: list[list[Tensor]] = []
    sizes: list[int] = []
    for n, step in enumerate(work):
        tensor = step.tensors[0]
        if tensor not in last_step or any(block[-1] is tensor for block in blocks):
            continue
        size = math.prod(evaluate(extent, known) for extent in tensor.extents) * tensor.dtype.numpy.itemsize
        free = [b for b, block in enumerate(blocks) if last_step[block[-1]] < n]
        if free:
            best = min(free, key=lambda b: (sizes[b] < size, abs(sizes[b] - size)))
            blocks[best].append(tensor)
            sizes[best] = max(sizes[best], size)
        else:
            blocks.append([tensor])
            sizes.append(size)
    return blocks
