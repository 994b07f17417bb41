"""A probe's findings: as JSON, which later versions must still read, and as JUnit XML."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal
from xml.etree.ElementTree import Element, ElementTree, SubElement

import msgspec

from twinfer.runtime.errors import InputError
from twinfer.runtime.triage import Fault

CaseOutcome = Literal["pass", "fallback", "unsupported", "wrong", "crash"]
"""The outcomes run from best to worst. With "fallback" the outputs were right, but the reference had a hand in them."""
FAILING = ("wrong", "crash")


@dataclass
class CaseResult:
    name: str
    op: str
    type: str
    outcome: CaseOutcome
    detail: str = ""


@dataclass
class Group:
    """The cases that fail for one cause, described by the first."""

    fault: Fault
    cases: list[str] = field(default_factory=list)


@dataclass
class ProbeReport:
    device: dict[str, Any]
    cases: list[CaseResult] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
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

    def _junit(self) -> Element:
        counts = self.counts()
        totals = {
            "tests": len(self.cases),
            "failures": counts["wrong"],
            "errors": counts["crash"],
            "skipped": counts["unsupported"],
        }
        suite = Element(
            "testsuite", {key: str(n) for key, n in totals.items()}, name=f"twinfer probe {self.device['id']}"
        )
        for case in self.cases:
            entry = SubElement(suite, "testcase", classname=case.op, name=case.name)
            if tag := {"wrong": "failure", "crash": "error", "unsupported": "skipped"}.get(case.outcome):
                SubElement(entry, tag, message="".join(filter(str.isprintable, case.detail)))
        return suite


def changes(before: ProbeReport, after: ProbeReport) -> list[tuple[CaseResult, CaseResult]]:
    """Return the cases that both probes ran with different outcomes."""
    old = {case.name: case for case in before.cases}
    return [(old[new.name], new) for new in after.cases if new.name in old and old[new.name].outcome != new.outcome]


def is_regression(old: CaseResult, new: CaseResult) -> bool:
    return (new.outcome in FAILING and old.outcome not in FAILING) or (
        new.outcome == "unsupported" and old.outcome not in FAILING
    )
