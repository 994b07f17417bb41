"""A probe's findings: as JSON, which later versions must still read, and as JUnit XML."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal
from xml.etree.ElementTree import Element, ElementTree, SubElement

import msgspec

from twinfer.runtime.diff.report import Verdict
from twinfer.runtime.errors import InputError
from twinfer.runtime.triage import Fault

CaseOutcome = Literal["pass", "fallback", "undefined", "unsupported", "wrong", "crash"]
"""The outcomes run from best to worst. With "fallback" the outputs were right, but the reference had a hand in them.

With "undefined" the device differs from the reference, but only where the specification defines no one answer.
"""
Certainty = Literal["certain", "likely", "doubtful"]
"""A fault breaks the specification; or IEEE 754 or one of twinfer's choices; or has an input outside the domain."""
Harm = Literal["wrong values", "crash", "error", "lost precision", "special values"]
"""The worst comes first. With "special values" the fault needs a NaN or an infinity."""
FAILING = ("wrong", "crash")

_JUNIT_TAGS = {"wrong": "failure", "crash": "error", "unsupported": "skipped", "undefined": "skipped"}


@dataclass
class CaseResult:
    name: str
    op: str
    type: str
    outcome: CaseOutcome
    detail: str = ""
    reason: str = ""
    """This says why an "undefined" case is no fault."""


@dataclass
class Group:
    """A group is one finding: the cases that fail for one cause, described by the reproducer of the first."""

    fault: Fault
    cases: list[str] = field(default_factory=list)
    type: str | None = None
    """This is the reproducer's element type. Reports that were written before findings were ranked lack all three."""
    certainty: Certainty | None = None
    harm: Harm | None = None


@dataclass
class ProbeReport:
    device: dict[str, Any]
    cases: list[CaseResult] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    """The finding that is most worth filing comes first."""
    complete: bool = True
    """This is False if the budget ended the probe."""
    seed: int = 0

    @staticmethod
    def read(path: Path) -> ProbeReport:
        """Read a report.json, or the one in a folder."""
        file = path / "report.json" if path.is_dir() else path
        try:
            return msgspec.json.decode(file.read_bytes(), type=ProbeReport)
        except msgspec.DecodeError as error:
            raise InputError(f"{file} is not a probe's report: {error}") from None

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "report.json").write_text(json.dumps(asdict(self), indent=1))
        ElementTree(self._junit()).write(folder / "junit.xml", encoding="utf-8", xml_declaration=True)

    def counts(self) -> Counter[str]:
        return Counter(case.outcome for case in self.cases)

    @property
    def verdict(self) -> Verdict:
        counts = self.counts()
        if self.groups or any(counts[outcome] for outcome in FAILING):
            return "mismatch"
        return "match" if counts["pass"] else "error"

    def _junit(self) -> Element:
        counts = self.counts()
        totals = {
            "tests": len(self.cases),
            "failures": counts["wrong"],
            "errors": counts["crash"],
            "skipped": counts["unsupported"] + counts["undefined"],
        }
        suite = Element(
            "testsuite", {key: str(n) for key, n in totals.items()}, name=f"twinfer probe {self.device['id']}"
        )
        for case in self.cases:
            entry = SubElement(suite, "testcase", classname=case.op, name=case.name)
            if tag := _JUNIT_TAGS.get(case.outcome):
                message = f"{case.reason}: {case.detail}" if case.reason else case.detail
                SubElement(entry, tag, message="".join(filter(str.isprintable, message)))
        return suite


def changes(before: ProbeReport, after: ProbeReport) -> list[tuple[CaseResult, CaseResult]]:
    """Return the cases that both probes ran with different outcomes."""
    old = {case.name: case for case in before.cases}
    return [(old[new.name], new) for new in after.cases if new.name in old and old[new.name].outcome != new.outcome]


def is_regression(old: CaseResult, new: CaseResult) -> bool:
    return (new.outcome in FAILING and old.outcome not in FAILING) or (
        new.outcome == "unsupported" and old.outcome not in FAILING
    )
