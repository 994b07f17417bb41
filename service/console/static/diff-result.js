// The verdict, then devices by outputs, then one output in detail.

import { get, isSaved, jobPath, send } from "./api.js";
import { fill, go, h } from "./dom.js";
import { count, duration, figure, list, plural, shape } from "./format.js";
import { heatMap } from "./heat-map.js";
import { histogram } from "./histogram.js";
import { values } from "./values.js";
import { action, badge, card, empty, facts, notices, table, verdict } from "./widgets.js";

const FIGURES = {
  relative_error: "relative error",
  healthy_error: "from honest rounding",
  cosine: "cosine",
  top1_agreement: "top-1 agreement",
  top5_agreement: "top-5 agreement",
  kl_divergence: "KL divergence",
  max_abs_error: "max absolute error",
  max_rel_error: "max relative error",
  relative_l2: "relative L2",
};

export async function diffResult(job) {
  const path = `${jobPath(job.id)}/diff`;
  const diff = await get(path);
  const detail = h("div.stack");
  const cells = [];

  function cell(result, comparison, n) {
    const onclick = () => {
      for (const other of cells) other.ariaPressed = other === button;
      const output = { ...diff.outputs[n], shape: result.shapes?.[n] ?? diff.outputs[n].shape };
      fill(detail, outputDetail(path, diff, result, comparison, output));
    };
    const button = h(`button.cell.${comparison.match ? "good" : "bad"}`, { onclick }, cellText(comparison));
    cells.push(button);
    return button;
  }

  const view = [
    banner(job, diff),
    notices(diff.warnings),
    card("Devices and outputs", matrix(diff, cell), generated(diff), extent(diff)),
    detail,
  ];
  (cells.find((button) => button.matches(".bad")) ?? cells[0])?.click();
  return view;
}

const differs = (result) => result.comparisons.some((comparison) => !comparison.match);

function parting({ device, first_mismatch_step: step, variable }) {
  const cause = variable ? `, and the variable ${variable.id} at step ${variable.step}` : "";
  return `On ${device} the outputs first differ at step ${step}${cause}.`;
}

function banner(job, { verdict: word, baseline, results, steps }) {
  const names = (chosen) => list(chosen.map((result) => result.device));
  const against = baseline === "expected" ? "the expected outputs" : baseline;
  const wrong = results.filter(differs);
  const silent = results.filter((result) => result.status !== "ok");
  const right = results.filter((result) => result.comparisons.length && !differs(result));
  const sentences = [
    wrong.length && `${names(wrong)} ${wrong.length > 1 ? "differ" : "differs"} from ${against}.`,
    ...(steps > 1 ? wrong.map(parting) : []),
    silent.length && `${names(silent)} gave no result.`,
    right.length && `${names(right)} ${right.length > 1 ? "agree" : "agrees"} with ${against}.`,
  ];
  const title = { match: "Match", mismatch: "Mismatch", error: "No result" }[word];
  const element = verdict(word, title, h("p", sentences.filter(Boolean).join(" ") || "Only the baseline was run."));
  const triage = ({ device }) =>
    action(
      `Triage ${device}`,
      async () => go("jobs", (await send("POST", `${jobPath(job.id)}/triage`, { device })).id),
      "primary",
    );
  if (!isSaved) element.append(h("div.row", [...wrong, ...silent].map(triage)));
  return element;
}

function matrix({ outputs, results, steps }, cell) {
  const header = (output) => [h("span.name", output.name), h("small", `${output.datatype} ${shape(output.shape)}`)];
  function row(result) {
    const device = h(
      "th.whole",
      { scope: "row" },
      result.device,
      result.emulated && badge("emulated"),
      result.precision && result.precision !== "f32" && badge(result.precision),
      steps > 1 && result.status === "ok" && badge(`step ${result.step}`),
      result.seconds != null && h("small", duration(result.seconds)),
    );
    if (result.comparisons.length) return [device, ...result.comparisons.map((c, n) => cell(result, c, n))];
    const text = result.error ? [badge(result.status), h("pre", result.error)] : outputs.length ? "baseline" : "ran";
    return [device, h("td.muted", { colspan: outputs.length || 1 }, text)];
  }
  return table(["Device", ...(outputs.length ? outputs.map(header) : [""])], results.map(row), "matrix");
}

function cellText({ match, mismatched, total, disagreement, max_abs_error: error }) {
  if (match) return [h("strong", "✓ match"), h("small", error ? `within ${figure(error)}` : "exact")];
  return [h("strong", "✕ mismatch"), h("small", disagreement ?? `${count(mismatched)} of ${count(total)}`)];
}

function generated(diff) {
  const inputs = Object.entries(diff.generated).map(([name, sizes]) => `${name} ${shape(sizes)}`);
  return inputs.length > 0 && h("p.muted", `Generated ${inputs.length > 1 ? "inputs" : "input"}: ${inputs.join(", ")}`);
}

function extent({ steps, swept }) {
  const sentences = [
    steps > 1 && `${steps} steps, counted from 0, shared one state.`,
    swept?.length && `The sweep tried ${plural(swept.length, "set")} of inputs.`,
  ].filter(Boolean);
  return sentences.length > 0 && h("p.muted", sentences.join(" "));
}

function outputDetail(path, diff, { device, step }, comparison, output) {
  const title = `${output.name} on ${device}${diff.steps > 1 ? ` at step ${step}` : ""}`;
  if (comparison.disagreement) {
    return card(title, empty("No elements can be compared", `It has ${comparison.disagreement}.`));
  }
  if (!comparison.total) return card(title, empty("The output is empty", `Its shape is ${shape(output.shape)}.`));
  const pair = { path, query: { device, output: output.name }, output, comparison };
  return [
    card(
      title,
      facts({
        mismatched: `${count(comparison.mismatched)} of ${plural(comparison.total, "element")}`,
        where: comparison.where ?? null,
        ...Object.fromEntries(
          Object.entries(FIGURES).map(([key, label]) => [label, comparison[key] == null ? null : figure(comparison[key])]),
        ),
        "NaN on one side": comparison.nan_mismatched ? count(comparison.nan_mismatched) : null,
        tolerance: comparison.tolerance,
      }),
    ),
    h("div.columns.even", card("Values", values(pair, diff.baseline)), card("Error map", heatMap(pair))),
    card("Error histogram", histogram(pair)),
  ];
}
