"""Writes kernels directly in the IR and runs them on a back end, with no compiler in between."""

from dataclasses import replace

import numpy as np

from twinfer.kernels.backend import Launch
from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir import indices
from twinfer.kernels.ir.evaluate import evaluate
from twinfer.kernels.ir.expr import F32, node, symbol, var
from twinfer.kernels.ir.kernel import Buffer, Kernel, Store, canonicalise
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.rewrite import load

SIZE = symbol(0, 1)
OUT, A, B, C = (Buffer(n, F32) for n in range(4))
WEIGHTS = replace(B, constant=True)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def counters(*extents):
    return [var(n, fn.as_expr(extent)) for n, extent in enumerate(extents)]


def at(*axes):
    return indices.flatten(axes, [axis.extent for axis in axes])


def reduced(kind, body, *over):
    return node(Opcode.REDUCE, body.type, (body, *over), kind)


def dot(left, right, *over):
    return node(Opcode.DOT, F32, (left, right, *over))


def launch(backend, kernel, memories, arguments=()):
    compiled = backend.schedule(kernel)
    memories = list(memories)
    for relayout in compiled.relayouts:
        memories.append(backend.allocate(relayout.size))
        launch(backend, relayout.kernel, [memories[-1], memories[relayout.source]])
    memories = [backend.allocate(0) if n in compiled.unused else memory for n, memory in enumerate(memories)]
    commands = backend.prepare([Launch(compiled, tuple(range(len(memories))), tuple(range(len(arguments))))])
    commands.run(memories, tuple(arguments))
    return commands, memories


def run(backend, kernel, out, inputs, size=None):
    """Gives the first store's buffer, which starts as `out`."""
    call, first = canonicalise(kernel), kernel.stores[0].buffer
    arrays = {first: out, **inputs}
    memories = [backend.upload(np.array(arrays[buffer], order="C").reshape(-1).view("u1")) for buffer in call.buffers]
    launch(backend, call.kernel, memories, [evaluate(e, {SIZE: size}) for e in call.arguments])
    return backend.download(memories[0], out.nbytes).view(out.dtype).reshape(out.shape)


def computed(backend, axes, value, inputs, size=None):
    shape = [evaluate(axis.extent, {SIZE: size}) for axis in axes]
    kernel = Kernel(tuple(axes), (Store(Buffer(0, value.type), at(*axes), value),))
    return run(backend, kernel, np.full(shape, 77, value.type.numpy), inputs, size)


def mapped(backend, function, scalar, *arrays):
    (i,) = counters(SIZE)
    inputs = {Buffer(n, scalar): array for n, array in enumerate(arrays, 1)}
    return computed(backend, [i], function(*[load(buffer, i) for buffer in inputs]), inputs, len(arrays[0]))


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-6 * np.abs(expected).max())
