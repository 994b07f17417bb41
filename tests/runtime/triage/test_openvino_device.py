import subprocess
import sys

import numpy as np
from building import layer, model
from planting import network, repro_command, stored

import twinfer
from twinfer.runtime.boundary import parameter
from twinfer.runtime.devices.catalog import DeviceId
from twinfer.runtime.dtypes import DType
from twinfer.runtime.triage.case import ReferenceCase
from twinfer.runtime.triage.faults import describe, reproduce
from twinfer.runtime.triage.trials import Control, TrialRunner
from twinfer.runtime.workers import DisposableWorkers, LocalTransport

TYPES = [DType.f32, DType.bf16, DType.f8e4m3, DType.i4, DType.u8, DType.boolean]


def conversions():
    """Each type goes in, and each comes out."""
    inputs = [parameter(f"x{n}", dtype, (2, 3)) for n, dtype in enumerate(TYPES)]
    widened = [layer("Convert", x, destination_type=DType.f32) for x in inputs[1:]]
    narrowed = [layer("Convert", inputs[0], destination_type=dtype) for dtype in TYPES[1:]]
    return model(inputs, *widened, *narrowed), [dtype.cast(np.arange(6).reshape(2, 3)) for dtype in TYPES]


def test_a_healthy_network_matches(tmp_path):
    assert twinfer.diff(stored(network(), tmp_path).xml, devices=["ov:cpu"]).verdict == "match"


def test_types_cross_intact_to_the_plugin_and_in_its_script(tmp_path):
    case = ReferenceCase.of(*conversions())
    with (
        DisposableWorkers(LocalTransport) as workers,
        TrialRunner.open(workers, DeviceId.parse("OV:CPU"), Control(), 600, 600) as runner,
    ):
        assert runner.test(case) is None
        case.calls[0].expected[-1][0, 0] = True  # the script gets this far only if the other outputs are right
        failure = runner.test(case)
        reproduce(runner, describe(case.layers, failure), failure, tmp_path)
    script = subprocess.run(repro_command(tmp_path), capture_output=True, text=True)
    assert script.stdout.startswith("MISMATCH: call 0, output 9: 1 of 6 wrong")
    assert "primitiveType" in (tmp_path / "report.md").read_text()


def test_telemetry_is_never_loaded():
    script = (
        "import sys; from twinfer.runtime.devices.openvino_device import openvino_devices; openvino_devices();"
        "sys.exit(any(module for name, module in sys.modules.items() if name.startswith('openvino_telemetry')))"
    )
    assert subprocess.run([sys.executable, "-P", "-c", script]).returncode == 0
