"""Loads and stores: of one element, of neighbouring ones, or of one for each lane."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from twinfer.kernels.cpu.code import LlvmValue, element_type, mangle, vector_type
from twinfer.kernels.cpu.frames import Frame
from twinfer.kernels.cpu.memory import CACHE_LINE
from twinfer.kernels.ir import indices
from twinfer.kernels.ir.expr import BOOL, MEMORY, ONE, TRUE, ZERO, Expr, fresh_var
from twinfer.kernels.ir.kernel import Buffer
from twinfer.kernels.ir.rewrite import substituter

_MOST_ZEROS = 1 << 14
_NEIGHBOURHOOD = 1 << 12


class _Place(NamedTuple):
    frame: Frame
    """This frame gives the offset a single value, unless the lanes are scattered."""
    width: int
    scattered: bool
    mask: LlvmValue | None


@lru_cache(4096)
def lane_stride(offset: Expr, counter: Expr, width: int) -> Expr | None:
    """Return how far the offset moves from one lane to the next, if that is the same for all of them."""
    if found := indices.linear(offset, counter):
        return found[0]
    # A division of the counter may still be steady within each aligned vector.
    lane = fresh_var("vector_lane", ONE * width)
    block = fresh_var("vector", (counter.extent + width - 1) // width)
    found = indices.linear(substituter({counter: block * width + lane})(offset), lane)
    return found[0] if found else None


def load_value(frame: Frame, e: Expr) -> LlvmValue:
    code, buffer, offset = frame.code, e.value, e.args[0]
    place = _locate(frame, buffer, offset, e.args[1], writes=False)
    element = _stored_type(buffer)
    width, mask = place.width, place.mask
    anchors = frame.needs(e)
    if place.scattered:
        value = _gather(frame, buffer, frame.value(offset), place, anchors)
    elif mask is not None and mask.width > 1:
        args = _address(place.frame, buffer, offset), _unaligned(frame), mask, _zero(frame, element, width)
        value = code.call(f"llvm.masked.load.{mangle(element, width)}.p0", element, width, *args, after=anchors)
    else:
        address = _address(place.frame, buffer, offset) if mask is None else _address_or_zeros(e, place, mask)
        value = code.pure(f"load {vector_type(element, width)}, {address}, align 1", element, width, address, *anchors)
    return code.binary("icmp ne", value, code.given("0", "i8")) if buffer.type is BOOL else value


def store(frame: Frame, buffer: Buffer, offset: Expr, value: LlvmValue, condition: Expr = TRUE) -> None:
    code = frame.code
    place = _locate(frame, buffer, offset, condition, writes=True)
    value = code.spread(code.convert("zext", value, "i8") if buffer.type is BOOL else value, place.width)
    if place.scattered:
        offsets = code.spread(frame.value(offset), place.width)
        address = code.advanced(frame.module.address(buffer), value.element, offsets)
    else:
        address = _address(place.frame, buffer, offset)
    if place.mask is None and not place.scattered:
        code.effect(f"store {value}, {address}, align 1")
    elif place.width == 1:
        assert place.mask is not None
        _store_if(frame, place.mask, value, address)
    else:
        kind = "scatter" if place.scattered else "store"
        name = f"llvm.masked.{kind}.{mangle(value.element, place.width)}.{mangle('ptr', address.width)}"
        mask = code.spread(place.mask or code.literal(True, BOOL), place.width)
        code.effect(code.call_text(name, "void", value, address, _unaligned(frame), mask))


def prefetch(frame: Frame, buffer: Buffer, offset: Expr, count: int = 1) -> None:
    """Ask for some elements in the level 2 cache. They may be outside the buffer."""
    if offset.holds & MEMORY:  # working the offset out would be a real load
        return
    code = frame.code
    hints = [code.given(hint, "i32") for hint in ("0", "2", "1")]  # a read, for level 2, of data
    for start in range(0, count, CACHE_LINE // buffer.type.numpy.itemsize):
        code.effect(code.call_text("llvm.prefetch.p0", "void", _address(frame, buffer, offset + start), *hints))


def _locate(frame: Frame, buffer: Buffer, offset: Expr, condition: Expr, writes: bool) -> _Place:
    lanes = frame.lanes
    mask = None if condition is TRUE else frame.value(condition)
    place = _Place(frame, 1, False, mask)
    if lanes is not None:
        varying = {name for name in offset.free if frame.value(name).width > 1}
        stride = lane_stride(offset, lanes.counter, lanes.width) if varying <= {lanes.counter} else None
        first = frame.bind({lanes.counter: lanes.first})
        if stride is ZERO and not writes and (mask is None or mask.width == 1):
            place = _Place(first, 1, False, mask)
        else:
            mask = frame.code.both(mask, lanes.active)
            place = _Place(first if stride is ONE else frame, lanes.width, stride is not ONE, mask)
    return _check_bounds(frame, buffer, offset, place) if frame.module.checked else place


def _check_bounds(frame: Frame, buffer: Buffer, offset: Expr, place: _Place) -> _Place:
    """Leave out the lanes that are outside the buffer, and raise the flag if there are any."""
    code = frame.code
    count = code.binary("udiv", frame.module.size(buffer), code.index(buffer.type.numpy.itemsize))
    position = (frame if place.width > 1 else place.frame).value(offset)
    outside = code.both(code.binary("icmp uge", position, count), place.mask)
    assert outside is not None
    _store_if(frame, code.in_any_lane(outside), code.index(1), frame.module.fault_flag())
    return place._replace(mask=code.both(place.mask, code.binary("icmp ult", position, count)))


def _store_if(frame: Frame, test: LlvmValue, value: LlvmValue, address: LlvmValue) -> None:
    with frame.code.only_if(test):
        frame.code.effect(f"store {value}, {address}, align 1")


def _address(frame: Frame, buffer: Buffer, offset: Expr) -> LlvmValue:
    address = frame.module.address(buffer)
    for step, _ in frame.terms(offset):
        address = frame.code.advanced(address, _stored_type(buffer), step)
    return address


def _address_or_zeros(e: Expr, place: _Place, mask: LlvmValue) -> LlvmValue:
    """Mask a load by choosing between its address and that of some zeros.

    Steps that change more often than the mask come after the choice, so that the loop over a padded pixel's
    channels runs through a row of zeros, with no test in it. So does a short literal step among lanes, so that the
    neighbouring pixels of a row share one choice.
    """
    frame, buffer = place.frame, e.value
    later = ZERO
    for step, term in frame.terms(e.args[0]):
        if step.scope.depth > mask.scope.depth and term.low >= 0 and term.high < _MOST_ZEROS:
            later += term
        elif term.is_const and frame.lanes is not None:
            later += term % _NEIGHBOURHOOD
    zeros = frame.module.zeros((int(later.high) + place.width) * buffer.type.numpy.itemsize)
    address = frame.code.select(mask, _address(frame, buffer, e.args[0] - later), zeros)
    for step, _ in frame.terms(later):
        address = frame.code.advanced(address, _stored_type(buffer), step)
    return address


def _gather(frame: Frame, buffer: Buffer, offsets: LlvmValue, place: _Place, anchors: list[LlvmValue]) -> LlvmValue:
    code, element, width = frame.code, _stored_type(buffer), place.width
    everywhere = code.spread(code.literal(True, BOOL), width)
    zero = _zero(frame, element, width)
    addresses = code.advanced(frame.module.address(buffer), element, code.spread(offsets, width))
    if place.mask is not None:
        # Where there is no gather instruction, a mask would cost a branch for each lane.
        addresses = code.select(place.mask, addresses, frame.module.zeros(buffer.type.numpy.itemsize))
    name = f"llvm.masked.gather.{mangle(element, width)}.{mangle('ptr', width)}"
    return code.call(name, element, width, addresses, _unaligned(frame), everywhere, zero, after=anchors)


def _stored_type(buffer: Buffer) -> str:
    return "i8" if buffer.type is BOOL else element_type(buffer.type)


def _zero(frame: Frame, element: str, width: int) -> LlvmValue:
    return frame.code.given("zeroinitializer", element, width)


def _unaligned(frame: Frame) -> LlvmValue:
    return frame.code.given("1", "i32")
