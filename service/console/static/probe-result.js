import { get, jobPath } from "./api.js";
import { check } from "./controls.js";
import { fill, h } from "./dom.js";
import { count, plural } from "./format.js";
import { reproducer } from "./reproducer.js";
import { badge, card, empty, notices, scrollingTable, table, toneOf, verdict } from "./widgets.js";
import { prose } from "./wording.js";

/** Worst first. */
const MARKS = { crash: "!", wrong: "✕", unsupported: "–", undefined: "?", fallback: "r", pass: "✓" };
const OUTCOMES = Object.keys(MARKS);
const FIRST_TYPES = ["f32", "f16", "bf16", "f64", "i8", "i16", "i32", "i64", "u8", "u16", "u32", "u64", "boolean"];
const CASES_LISTED = 8;

export async function probeResult(job) {
  const report = await get(`${jobPath(job.id)}/probe`);
  const detail = h("div.stack.beside", { tabindex: -1 });
  const grid = h("div");
  const show = (cases) => fill(detail, cellDetail(job, report, cases));
  const open = (cases) => show(cases).focus();
  const redraw = (onlyTrouble) => fill(grid, opTable(report.cases, onlyTrouble, open));
  const first = report.cases.find((each) => toneOf(each.outcome) === "bad");
  if (first) show(report.cases.filter((each) => each.op === first.op && each.type === first.type));
  redraw(false);
  const legend = OUTCOMES.toReversed().map((outcome) => h("span.check", mark("span", outcome), outcome));
  return [
    banner(report),
    notices(report.complete ? [] : ["The time ran out before every case had run."]),
    findings(report, open),
    h(
      "div.columns.probe",
      card(
        "Ops and types",
        h("div.row.muted", legend),
        check("Only ops that did not all pass", { onchange: (event) => redraw(event.target.checked) }),
        grid,
      ),
      detail,
    ),
    falseAlarms(report.cases),
  ];
}

function banner({ cases, groups, device }) {
  const tally = Map.groupBy(cases, (each) => each.outcome);
  const counts = OUTCOMES.filter((each) => tally.has(each)).map((each) => `${count(tally.get(each).length)} ${each}`);
  const failing = cases.filter((each) => toneOf(each.outcome) === "bad").length;
  const clean = cases.length ? "No fault" : "No case ran";
  const found = groups.length ? plural(groups.length, "fault") : failing ? plural(failing, "failing case") : clean;
  return verdict(
    groups.length || failing ? "wrong" : tally.has("pass") ? "pass" : "error",
    `${found} on ${device.id}`,
    [
      h("p", `${plural(cases.length, "case")}${counts.length ? ": " : ""}${counts.join(", ")}.`),
      h("p.muted", `${device.name} · driver: ${device.driver} `, device.emulated && badge("emulated")),
    ],
  );
}

/** The findings in their ranked order. Older reports have no type, harm or certainty. */
function findings({ groups, cases }, open) {
  const row = (group) => {
    const own = () => cases.filter((each) => group.cases.includes(each.name));
    return [
      h("button", { onclick: () => open(own()) }, group.fault.ops.join(" → ")),
      group.type ?? "",
      group.harm ?? "",
      group.certainty ?? "",
      count(group.cases.length),
      prose(group.fault.explanation),
    ];
  };
  const headers = ["Ops", "Type", "Harm", "Certainty", "Cases", "What is wrong"];
  return groups.length ? card("Findings", table(headers, groups.map(row))) : null;
}

function falseAlarms(cases) {
  const apart = cases.filter((each) => each.outcome === "undefined");
  const alike = [...Map.groupBy(apart, (each) => `${each.op}: ${each.reason}`).values()];
  if (!alike.length) return null;
  return card(
    "Not faults",
    h("p.muted", "The device differs from the reference here, but the specification defines no one answer."),
    table(
      ["Op", "Why", "Cases"],
      alike.map((own) => [own[0].op, own[0].reason, count(own.length)]),
    ),
  );
}

const mark = (tag, outcome, attributes = {}) => h(`${tag}.mark.${toneOf(outcome)}`, attributes, MARKS[outcome]);

function opTable(cases, onlyTrouble, open) {
  const present = new Set(cases.map((each) => each.type));
  const types = [...new Set([...FIRST_TYPES.filter((type) => present.has(type)), ...[...present].sort()])];
  const ops = [...Map.groupBy(cases, (each) => each.op)]
    .filter(([, own]) => !onlyTrouble || own.some((each) => each.outcome !== "pass"))
    .sort(([a], [b]) => a.localeCompare(b));

  function cell(own) {
    const worst = OUTCOMES.find((outcome) => own.some((each) => each.outcome === outcome));
    if (!worst) return null;
    const title = `${own[0].op} ${own[0].type}: ${worst}`;
    if (worst === "pass") return mark("span", worst, { title });
    return mark("button", worst, { title, "aria-label": title, onclick: () => open(own) });
  }

  const row = ([op, own]) => [
    h("th", { scope: "row" }, op),
    ...types.map((type) => cell(own.filter((each) => each.type === type))),
  ];
  return ops.length
    ? scrollingTable(["Op", ...types], ops.map(row), "grid")
    : empty("Nothing to show", "No case is left.");
}

function cellDetail(job, report, cases) {
  const troubled = cases.filter((each) => each.outcome !== "pass");
  const groups = report.groups.filter((group) => troubled.some((each) => group.cases.includes(each.name)));
  const words = (each) => (each.reason ? `No fault, as ${each.reason}. ${each.detail}` : each.detail);
  const item = (each) =>
    h("li", badge(each.outcome), " ", h("code", each.name), h("p.muted", prose(words(each) ?? "")));
  return [
    card(
      `${cases[0].op} in ${cases[0].type}`,
      h("ul.cases", troubled.slice(0, CASES_LISTED).map(item)),
      troubled.length > CASES_LISTED && h("p.muted", `And ${troubled.length - CASES_LISTED} more.`),
    ),
    groups.map(({ fault, cases: all }) =>
      card(
        `Reproducer: ${fault.ops.join(" → ")}`,
        h("p", `${plural(all.length, "case")} failed for this cause. `, prose(fault.explanation)),
        fault.caveat && h("p", prose(fault.caveat)),
        reproducer(job, fault),
      ),
    ),
  ];
}
