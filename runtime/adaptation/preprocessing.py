"""The way from what a caller sends to what a model takes.

The steps and their order are those that OpenVINO Model Server gives to OpenVINO's PrePostProcessor: colour, element
type, mean, scale, and then the model's own element type and layout.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from twinfer.runtime.adaptation.layers import add_layer
from twinfer.runtime.adaptation.layouts import NHWC, YUV_PLANE, Conversion, Layout
from twinfer.runtime.adaptation.options import GraphOptions
from twinfer.runtime.analysis.signature import admits, shape_text
from twinfer.runtime.boundary import Parameter, constant
from twinfer.runtime.dtypes import FLOATS, DType
from twinfer.runtime.errors import ModelError
from twinfer.runtime.graph import DeclaredShape, Extent, Node, Port, Value

_COLOURS = ("RGB", "BGR")
_CHROMA_PLANES = {"NV12": {}, "I420": {}, "NV12_2": {"UV": 2}, "I420_3": {"U": 1, "V": 1}}
"""The planes that each YUV format has beside its first, with their numbers of channels."""
_LUMA = {"R": 0.299, "G": 0.587, "B": 0.114}
_TYPE_PREFIXES = {"uint": "u", "int": "i", "fp": "f"}


@dataclass(frozen=True)
class InputPipeline:
    """The preprocessing of one input."""

    port: Port
    """The model's own input."""
    options: GraphOptions
    conversion: Conversion
    sent_colour: str = ""
    taken_colour: str = ""

    @staticmethod
    def of(port: Port, sent: Layout, taken: Layout, rank: int | None, options: GraphOptions) -> "InputPipeline":
        """Describe the pipeline from the caller's layout, `sent`, to the model's, `taken`."""
        colours = parse_colours(options.color_format)
        if colours and rank == 4 and "C" not in sent.names | taken.names:
            sent = taken = NHWC
        if colours and colours[0] in _CHROMA_PLANES:
            sent = NHWC
        return InputPipeline(port, options, Conversion.between(sent, taken, rank), *colours)

    @property
    def layout(self) -> Layout:
        """Return the layout in which the caller sends the input."""
        return self.conversion.source

    def sent_shape(self, taken: DeclaredShape) -> DeclaredShape:
        """Return the shape that the caller must send for the model to get this one."""
        shape = self.conversion.source_shape(taken)
        if not self.sent_colour or shape is None:
            return shape
        axis = self._channel_axis("color_format", shape, 1 if self.taken_colour == "GRAY" else 3)
        if self.sent_colour in _COLOURS:
            return (*shape[:axis], 3, *shape[axis + 1 :])
        batch, height, width, _ = shape
        return batch, height if _CHROMA_PLANES[self.sent_colour] else _scale_dimension(height, 3, 2), width, 1

    def build(self, shape: DeclaredShape) -> tuple[list[Port], Value]:
        """Return the inputs that the caller feeds, the first of this shape, and the value that the model gets."""
        name, own_type = self.port.value.node.name, self.port.value.dtype
        sent_type, working_type = parse_types(self.options.precision) or (own_type, own_type)
        ports = self._declare(sent_type, shape)
        value = self._convert_colour([port.value for port in ports], shape)
        value = _convert_type(value, working_type, f"{name}/precision")
        channels = None if not self.sent_colour else 1 if self.taken_colour == "GRAY" else 3
        value = self._normalise(value, "mean", "Subtract", self.options.mean, shape, channels)
        value = self._normalise(value, "scale", "Divide", self.options.scale, shape, channels)
        value = _convert_type(value, own_type, f"{name}/model_precision")
        return ports, self.conversion.apply(value, f"{name}/layout")

    def _declare(self, dtype: DType, shape: DeclaredShape) -> list[Port]:
        sent = YUV_PLANE if self.sent_colour in _CHROMA_PLANES else self.layout
        layout = str(sent) if shape is None or sent.fits(len(shape)) else None

        def declare(suffix: str, shape: DeclaredShape) -> Port:
            node = Node(self.port.value.node.name + suffix, Parameter(element_type=dtype, shape=shape, layout=layout))
            return Port(self.port.name + suffix, Value(node), tuple(alias + suffix for alias in self.port.aliases))

        if not (planes := _CHROMA_PLANES.get(self.sent_colour)):
            return [declare("", shape)]
        if shape is None or len(shape) != 4:
            raise ModelError(f"option 'color_format' needs an input of rank 4, not {shape_text(shape)}")
        halved = (shape[0], _scale_dimension(shape[1], 1, 2), _scale_dimension(shape[2], 1, 2))
        return [declare("/Y", shape), *(declare(f"/{plane}", (*halved, count)) for plane, count in planes.items())]

    def _convert_colour(self, planes: Sequence[Value], shape: DeclaredShape) -> Value:
        name, value = f"{self.port.value.node.name}/color_format", planes[0]
        if not self.sent_colour:
            return value
        if self.sent_colour in _CHROMA_PLANES:
            return add_layer(name, f"{self.sent_colour[:4]}to{self.taken_colour}", *planes)
        axis = self._channel_axis("color_format", shape, 3)
        if self.taken_colour in _COLOURS:
            return add_layer(name, "Gather", value, [2, 1, 0], axis)
        real = value if value.dtype in FLOATS else _convert_type(value, DType.f32, f"{name}/real")
        luma = [_LUMA[channel] for channel in self.sent_colour]
        weights = _per_channel(f"{name}/luma", luma, real.dtype, len(shape or ()) - axis)
        grey = add_layer(name, "ReduceSum", add_layer(f"{name}/parts", "Multiply", real, weights), axis, keep_dims=True)
        if real is value:
            return grey
        rounded = add_layer(f"{name}/rounded", "Round", grey, mode="half_to_even")
        return _convert_type(rounded, value.dtype, f"{name}/whole")

    def _normalise(
        self,
        value: Value,
        key: str,
        type_name: str,
        numbers: Sequence[float] | None,
        shape: DeclaredShape,
        channels: int | None,
    ) -> Value:
        """Apply a mean or a scale. `channels` is their number after a change of colour, if there is one."""
        if not numbers:
            return value
        if value.dtype not in FLOATS:
            raise ModelError(
                f"option {key!r} needs floating-point values, but input {self.port.name!r} is {value.dtype}; "
                "convert it with option 'precision', such as uint8:fp32"
            )
        trailing = 0
        if len(numbers) > 1:
            if channels not in (None, len(numbers)):
                raise ModelError(f"option {key!r} has {len(numbers)} values, but {self.taken_colour} has {channels}")
            trailing = len(shape or ()) - self._channel_axis(key, shape, None if channels else len(numbers))
        name = f"{self.port.value.node.name}/{key}"
        return add_layer(name, type_name, value, _per_channel(f"{name}/values", numbers, value.dtype, trailing))

    def _channel_axis(self, key: str, shape: DeclaredShape, channels: int | None) -> int:
        """Return the position of the channels, which must admit this many."""
        advice = "say where they are with option 'layout', such as NCHW or NHWC:NCHW"
        if shape is None or not self.layout.fits(len(shape)) or (axis := self.layout.find("C", len(shape))) is None:
            raise ModelError(f"option {key!r} needs the channels of input {self.port.name!r}; {advice}")
        if channels and not admits(shape[axis], channels):
            raise ModelError(
                f"option {key!r} needs {channels} channels, but input {self.port.name!r} has the shape "
                f"{shape_text(shape)} and the layout {self.layout}; if they are elsewhere, {advice}"
            )
        return axis


def parse_colours(text: str | None) -> tuple[str, ...]:
    """Return the caller's format and the model's, or nothing if they are one.

    Only a YUV format can be the caller's and only GRAY the model's, so those may stand on either side.
    """
    if not text:
        return ()
    first, _, second = text.upper().replace(" ", "").partition(":")
    if first == second and first in (*_COLOURS, *_CHROMA_PLANES, "GRAY"):
        return ()
    for sent, taken in ((first, second), (second, first)):
        if (sent in _COLOURS and taken in (*_COLOURS, "GRAY")) or (sent in _CHROMA_PLANES and taken in _COLOURS):
            return sent, taken
    raise ModelError(
        f"option 'color_format' is {text!r}; expected the caller's format and the model's, such as BGR:RGB, "
        f"that convert RGB or BGR to RGB, BGR or GRAY, or {', '.join(_CHROMA_PLANES)} to RGB or BGR"
    )


def parse_types(text: str | None) -> list[DType]:
    """Return the caller's element type and the one that it is converted to, or nothing."""
    if not text:
        return []
    spelt = text.lower().replace(" ", "")
    for long, short in _TYPE_PREFIXES.items():
        spelt = spelt.replace(long, short)
    numbers = {dtype.name: dtype for dtype in DType if dtype.is_number}
    names = spelt.split(":")
    if len(names) != 2 or not all(name in numbers for name in names):
        raise ModelError(
            f"option 'precision' is {text!r}; expected the caller's type and the model's, such as uint8:fp32"
        )
    return [numbers[name] for name in names]


def _convert_type(value: Value, dtype: DType, name: str) -> Value:
    return value if value.dtype is dtype else add_layer(name, "Convert", value, destination_type=dtype)


def _per_channel(name: str, numbers: Sequence[float], dtype: DType, rank: int) -> Value:
    """Return a constant of this rank with the numbers on its first axis. They pass through f32, as OpenVINO's do."""
    return constant(name, np.array(numbers, np.float32).reshape([-1, *[1] * rank][:rank]), dtype)


def _scale_dimension(dim: int | Extent, numerator: int, denominator: int) -> int | Extent:
    if isinstance(dim, int):
        return dim * numerator // denominator
    return Extent(dim.low * numerator // denominator, dim.high and dim.high * numerator // denominator)
