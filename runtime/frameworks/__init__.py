"""Models in a framework's own format, run by that framework. It is imported only when such a file is opened."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
from dataclasses import dataclass
from pathlib import Path

from twinfer.runtime.errors import InputError
from twinfer.runtime.frameworks.base import SourceModel


@dataclass(frozen=True)
class Framework:
    name: str
    device: str
    """This device runs the framework's files."""
    suffix: str
    extra: str
    """This extra of twinfer installs the packages."""
    packages: tuple[str, ...]
    """The last of these packages does the computing."""

    @property
    def is_installed(self) -> bool:
        return all(map(importlib.util.find_spec, self.packages))

    def describe(self) -> str:
        """Return the name and the release. ONNX Runtime comes in packages of several names, such as onnxruntime-gpu."""
        package = self.packages[-1]
        try:
            return f"{self.name} {importlib.metadata.version(package)}"
        except importlib.metadata.PackageNotFoundError:
            return f"{self.name} {importlib.import_module(package).__version__}"

    def require(self) -> None:
        if not self.is_installed:
            raise InputError(f"{self.suffix} files need the {self.extra} extra: pip install {' '.join(self.packages)}")


TORCH = Framework("PyTorch", "TORCH:CPU", ".pt2", "torch", ("torch",))
ONNX = Framework("ONNX Runtime", "ORT:CPU", ".onnx", "onnx", ("onnx", "onnxruntime"))
FRAMEWORKS = {"TORCH": TORCH, "ORT": ONNX}
"""The keys are the families of their devices."""


def name_framework(extra: str) -> Framework:
    """Return the framework that goes by this name, which is that of its extra."""
    for framework in FRAMEWORKS.values():
        if framework.extra == extra.lower():
            return framework
    raise InputError(f"there is no framework {extra!r}; there are torch and onnx")


def find_framework(path: str | os.PathLike[str]) -> Framework | None:
    """Return the framework whose files are named like this one."""
    return next((found for found in FRAMEWORKS.values() if found.suffix == Path(path).suffix.lower()), None)


def open_source(path: str | os.PathLike[str]) -> SourceModel:
    """Read a .pt2 or an .onnx file. Loading a .pt2 runs whatever code it holds."""
    framework = find_framework(path)
    assert framework
    framework.require()
    if framework is TORCH:
        from twinfer.runtime.frameworks.torch_model import TorchModel

        return TorchModel(Path(path))
    from twinfer.runtime.frameworks.onnx_model import OnnxModel

    return OnnxModel(Path(path))
