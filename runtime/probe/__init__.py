"""Runs small graphs on a device to find its faults before a user does."""

from twinfer.runtime.probe.cases import Selection
from twinfer.runtime.probe.report import ProbeReport, changes
from twinfer.runtime.probe.run import probe
from twinfer.runtime.probe.shards import sharded_probe

__all__ = ["ProbeReport", "Selection", "changes", "probe", "sharded_probe"]
