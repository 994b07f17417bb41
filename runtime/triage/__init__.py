"""From a model that is wrong on a device to the layers at fault, an explanation and a tiny reproducer."""

from twinfer.runtime.triage.result import Fault, TriageResult
from twinfer.runtime.triage.run import DEFAULT_BUDGET, DEFAULT_TIMEOUT, triage
from twinfer.runtime.triage.trials import CancelledError, Control

__all__ = ["DEFAULT_BUDGET", "DEFAULT_TIMEOUT", "CancelledError", "Control", "Fault", "TriageResult", "triage"]
