"""The serving options that change a graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class GraphOptions:
    """The changes to make to a graph, in the notation of OpenVINO Model Server's config.json."""

    shape: str | Mapping[str, str] | None = None
    batch_size: int | str | None = None
    max_batch_size: int = 0
    layout: str | Mapping[str, str] | None = None
    color_format: str | None = None
    precision: str | None = None
    mean: Sequence[float] | None = None
    scale: Sequence[float] | None = None
    input_names: Mapping[str, str] = field(default_factory=dict)
    """New names for inputs, by their old ones."""
    output_names: Mapping[str, str] = field(default_factory=dict)
    """New names for outputs, by their old ones."""

    @property
    def preprocesses(self) -> bool:
        """Tell whether the input's values are converted, and not only moved."""
        return bool(self.color_format or self.precision or self.mean or self.scale)
