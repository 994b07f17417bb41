"""OpenVINO as a peer for tests."""

import functools
import sys


@functools.cache
def core():
    # Importing the package also starts its converter's telemetry, unless the converter cannot be imported.
    sys.modules.setdefault("openvino.tools.ovc", None)
    import openvino

    return openvino.Core()
