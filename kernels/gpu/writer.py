"""Writes the body of one GPU function, naming each expression once in the scope that first needs it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from twinfer.kernels.gpu.dialect import ADMIT_NEXT, NATIVE_FORMATS, WAIT_FOR_INPUTS, Dialect, buffer_name, size_name
from twinfer.kernels.gpu.hardware import Hardware
from twinfer.kernels.gpu.vectors import Access, Vector, find_runs
from twinfer.kernels.ir import functions as fn
from twinfer.kernels.ir import indices
from twinfer.kernels.ir.expr import MEMORY, TRUE, Expr, Scalar, bound_by, node, var
from twinfer.kernels.ir.kernel import Buffer, Store
from twinfer.kernels.ir.legalise import Legaliser
from twinfer.kernels.ir.loops import find_hoistable
from twinfer.kernels.ir.opcodes import Opcode
from twinfer.kernels.ir.rewrite import accesses, walk

WHOLLY = 0
_FIRST_OWN_ID = 1 << 20
"""The writer numbers its own counters and buffers from here, past those of any kernel."""


class Writer:
    def __init__(self, hardware: Hardware, dialect: Dialect) -> None:
        self.hardware = hardware
        self.dialect = dialect
        self.lines: list[str] = []
        self.buffer_ids: set[int] = set()
        self.symbol_ids: set[int] = set()
        self.shared_bytes = 0
        """CUDA gives a function this much local memory at its launch."""
        self.has_waited = False
        self.legal = Legaliser(NATIVE_FORMATS)
        self._depth = 1
        self._names: dict[Expr, str] = {}
        self._vectors: dict[tuple[str, ...], str] = {}
        self._locals: dict[int, str] = {}
        self._ids = itertools.count(_FIRST_OWN_ID)
        self._numbers = itertools.count()

    def line(self, text: str) -> None:
        self.lines.extend("    " * self._depth + line for line in text.splitlines())

    def ptx(self, instruction: str) -> None:
        """Write an instruction that orders memory accesses, on hardware that has PTX. Other hardware needs none."""
        if self.hardware.has_ptx:
            self.line(f'asm volatile("{instruction}" ::: "memory");')

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        outer = dict(self._names)
        self.line(f"{header} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")
        self._names = outer

    def declare(self, type_name: str, text: str, stem: str = "v") -> str:
        name = f"{stem}{next(self._numbers)}"
        self.line(f"{type_name} {name} = {text};")
        return name

    def bind(self, variable: Expr, name: str) -> None:
        """Give a counter or a carry its C text, forgetting whatever was worked out from an earlier one."""
        if variable in self._names:
            self._names = {e: text for e, text in self._names.items() if variable not in e.free}
        self._names[variable] = name

    def new_counter(self, extent: Expr | int | None) -> Expr:
        return var(next(self._ids), None if extent is None else fn.as_expr(extent))

    def counter(self, stem: str, position: Expr | str, extent: Expr | int | None) -> Expr:
        """Return a new counter that holds this position, which is known to lie below the extent."""
        made = self.new_counter(extent)
        self.bind(made, self.declare("const idx", position if isinstance(position, str) else self(position), stem))
        return made

    def clamp(self, position: Expr, extent: Expr) -> Expr:
        """Repeat the last row or column past the edge, where results are dropped, so that loads need no mask."""
        if (position < extent) is TRUE:
            return position
        return self.counter("held", fn.minimum(position, extent - 1), extent)

    def opaque(self, scalar: Scalar, text: str) -> Expr:
        """Return an expression that stands for some C text."""
        made = node(Opcode.CARRY, scalar, (), next(self._ids))
        self.bind(made, text)
        return made

    def local(self, scalar: Scalar, name: str) -> Buffer:
        """Return a buffer that stands for a declared pointer to local memory."""
        made = Buffer(next(self._ids), scalar)
        self._locals[made.id] = name
        return made

    def declare_shared(self, size: int) -> None:
        """Declare `shared`, the function's one array in local memory, which may be as large as the hardware allows."""
        if self.hardware.language == "cuda":
            self.shared_bytes = size
            self.line("extern __shared__ __align__(1024) float4 shared[];")
        else:
            self.line(f"LOCAL_ARRAY float4 shared[{size // 16}];")

    def wait_for_inputs(self) -> None:
        """Wait here, and not at the start, for the kernel ahead. Until then only constants may be touched."""
        self.has_waited = True
        if self.hardware.overlaps_launches:
            self.line(f"{WAIT_FOR_INPUTS} {ADMIT_NEXT}")

    def spread(self, position: Expr, counters: Sequence[Expr]) -> None:
        """Bind the counters to the index at a row-major position."""
        names = [self(part) for part in indices.unflatten(position, [counter.extent for counter in counters])]
        for counter, name in zip(counters, names, strict=True):
            self.bind(counter, name)

    @contextmanager
    def loop(
        self, counter: Expr, first: str = "0", step: int = 1, end: Expr | None = None, unroll: int | None = None
    ) -> Iterator[None]:
        """Open a loop. `unroll` is how many turns the compiler is to write out at a time, or WHOLLY."""
        name = f"i{next(self._numbers)}"
        bound = self(counter.extent if end is None else end)
        if unroll is not None:
            self.line(f"#pragma unroll {unroll or ''}".rstrip())
        with self.block(f"for (idx {name} = {first}; {name} < {bound}; {name} += {step})"):
            self.bind(counter, name)
            yield

    @contextmanager
    def loops(self, counters: Sequence[Expr], roots: Sequence[Expr]) -> Iterator[None]:
        """Open nested loops around these expressions, with each loop inside them moved out as far as it can go."""
        with ExitStack() as nest:
            for level, counter in enumerate(counters):
                self.hoist(roots, counters[level:])
                nest.enter_context(self.loop(counter))
            yield

    def hoist(self, roots: Iterable[Expr], unbound: Sequence[Expr]) -> None:
        for loop in find_hoistable(map(self.legal, roots), self._bound().difference(unbound)):
            self._text(loop)

    def precompute(self, roots: Iterable[Expr]) -> None:
        """Work out now every part of these expressions that needs no counter but the bound ones."""
        bound = self._bound()
        for e in walk(map(self.legal, roots), lambda e: e.op is not Opcode.VAR and e not in self._names):
            if e.free <= bound:
                self._text(e)

    def __call__(self, e: Expr) -> str:
        """Return the name or the literal that holds an expression's value, after any statements that it needs."""
        return self._text(self.legal(e))

    def define(self, e: Expr, name: str) -> None:
        self._names[self.legal(e)] = name

    def accumulate(self, kind: str, total: str, term: Expr) -> None:
        self.line(f"{total} = {self(fn.combine(kind, self.opaque(term.type, total), term))};")

    def fetch(self, roots: Iterable[Expr], is_read_once: bool = False) -> None:
        """Issue the loads in these expressions now, as vectors where alignment can be proved.

        Under CUDA, vectors that are read once are the first to leave the card's caches.
        """
        bound = self._bound()
        parts = walk(map(self.legal, roots), lambda e: e.holds & MEMORY and e not in self._names)
        loads = [e for e in parts if e.op is Opcode.LOAD and e.free <= bound]
        for run in find_runs([Access(e.value, *e.args[:2]) for e in loads]):
            first = loads[run[0]]
            if len(run) == 1:
                self._text(first)
                continue
            vector = self._make_vector(first.type, len(run))
            whole = self.declare(f"const {vector.name}", self._load(first, vector, is_read_once))
            elements = tuple(vector.element(whole, position) for position in range(len(run)))
            self._names.update(zip((loads[member] for member in run), elements, strict=True))
            self._vectors[elements] = whole

    def prefetch(self, e: Expr) -> None:
        """Hint that the loads in an expression will soon be made, on hardware that has PTX."""
        for each in accesses(e) if self.hardware.has_ptx else ():
            place = self._place(each.value, self.legal(each.args[0]), None)
            self.line(f'asm volatile("prefetch.global.L2 [%0];" :: "l"(&{place}));')

    def store(self, stores: Sequence[Store]) -> None:
        """Write these stores. Every value is worked out before any is stored."""
        self.fetch(store.value for store in stores)
        values = [self(store.value) for store in stores]
        places = [Access(s.buffer, self.legal(s.offset), self.legal(s.mask)) for s in stores]
        statements = []
        for run in sorted(find_runs(places)):
            buffer, offset, mask = places[run[0]]
            vector = self._make_vector(buffer.type, len(run)) if len(run) > 1 else None
            elements = tuple(values[member] for member in run)
            value = self._vectors.get(elements) or (vector.join(elements) if vector else elements[0])
            guard = "" if mask is TRUE else f"if ({self._text(mask)}) "
            statements.append(f"{guard}{self._place(buffer, offset, vector)} = {value};")
        self.line("\n".join(statements))

    def copy_async(self, first: Store) -> None:
        """Start to copy 16 bytes to local memory, given the store of the first load. A false mask gives zeros."""
        source, (offset, mask) = first.value.value, first.value.args[:2]
        self.buffer_ids.add(source.id)
        target = f"local_address({self._locals[first.buffer.id]} + {self(first.offset)})"
        size = "16" if mask is TRUE else f"{self(mask)} ? 16 : 0"
        self.line(
            'asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"\n'
            f'    :: "r"({target}), "l"({buffer_name(source.id)} + {self(offset)}), "r"({size}) : "memory");'
        )

    def _make_vector(self, scalar: Scalar, length: int) -> Vector:
        return Vector(scalar, self.dialect.stored_name(scalar), length)

    def _bound(self) -> set[Expr]:
        return {e for e in self._names if e.op in (Opcode.VAR, Opcode.CARRY)}

    def _text(self, e: Expr) -> str:
        if e.op is Opcode.CONST:
            return self.dialect.write_literal(e)
        if e.op is Opcode.SYMBOL:
            self.symbol_ids.add(e.value[0])
            return size_name(e.value[0])
        if e not in self._names:
            name = self._statements(e)
            self._names[e] = name
        return self._names[e]

    def _statements(self, e: Expr) -> str:
        if e.op is Opcode.REDUCE:
            return self._reduce(e)
        if e.op is Opcode.FOLD:
            return self._fold(e)
        if e.op is Opcode.ITEM:
            return self._text(e.args[0]).split()[e.value]
        if e.op is Opcode.LOAD:
            text = self._load(e, None)
        else:
            text = self.dialect.write_primitive(e, [self._text(arg) for arg in e.args])
        return self.declare(f"const {self.dialect.type_name(e.type)}", text)

    def _place(self, buffer: Buffer, offset: Expr, vector: Vector | None) -> str:
        self.buffer_ids.add(buffer.id)
        name = self._locals.get(buffer.id, buffer_name(buffer.id))
        if vector is None:
            return f"{name}[{self._text(offset)}]"
        space = "__local" if buffer.id in self._locals else "__global"
        return f"*({space} {vector.name} *)({name} + {self._text(offset)})"

    def _load(self, e: Expr, vector: Vector | None, is_read_once: bool = False) -> str:
        offset, mask = e.args[:2]
        place = self._place(e.value, offset, vector)
        if is_read_once and self.hardware.language == "cuda" and e.type.bits <= 32:
            place = f"__ldcs(&{place})"
        return place if mask is TRUE else f"{self._text(mask)} ? {place} : {vector.zero if vector else 0}"

    def _reduce(self, e: Expr) -> str:
        body, *counters = e.args
        total = self.declare(self.dialect.type_name(e.type), self(fn.identity(e.value, e.type)), "total")
        with self.loops(counters, [body]):
            self.accumulate(e.value, total, body)
        return total

    def _fold(self, e: Expr) -> str:
        """Write a fold's loop, and return the names of its results with spaces between."""
        count = e.value
        counter, *carries = bound_by(e)
        firsts, nexts = e.args[2 + count : 2 + 2 * count], e.args[2 + 2 * count :]
        types = [self.dialect.type_name(carry.type) for carry in carries]
        names = [self.declare(name, self._text(first), "carry") for name, first in zip(types, firsts, strict=True)]
        self.hoist(nexts, bound_by(e))
        with self.loop(counter, end=e.args[0]):
            for carry, type_name, name in zip(carries, types, names, strict=True):
                self.bind(carry, self.declare(f"const {type_name}", name))  # a copy, since they all change at once
            for name, value in zip(names, [self._text(value) for value in nexts], strict=True):
                self.line(f"{name} = {value};")
        return " ".join(names)
