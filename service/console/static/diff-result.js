// The verdict, then devices by outputs, then one output in detail.

import { answers } from "./answers.js";
import { get, jobPath } from "./api.js";
import { fill, h } from "./dom.js";
import { count, duration, figure, list, options, plural, shape } from "./format.js";
import { followUp } from "./job-actions.js";
import { outputDetail } from "./output-detail.js";
import { sequence } from "./sequence.js";
import { generatedInputs } from "./tensor-inputs.js";
import { badge, card, notices, table, verdict } from "./widgets.js";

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
    diff.prompt && answers(diff),
    diff.steps > 1 && sequence(diff),
    card("Devices and outputs", matrix(diff, cell), generatedInputs(diff.generated)),
    diff.swept?.length > 0 && sweep(diff),
    detail,
  ];
  (cells.find((button) => button.matches(".bad")) ?? cells[0])?.click();
  return view;
}

const differs = (result) => result.comparisons.some((comparison) => !comparison.match);

const isNarrow = ({ precision }) => ["f16", "bf16"].includes(precision);

function parting({ device, first_mismatch_step: step, variable }, unit) {
  const cause = variable ? `, and the variable '${variable.id}' at step ${variable.step}` : "";
  return `On ${device} the outputs first differ at ${unit} ${step}${cause}.`;
}

function banner(job, { verdict: word, baseline, results, steps, prompt }) {
  const names = (chosen) => list(chosen.map((result) => result.device));
  const against = baseline === "expected" ? "the expected outputs" : baseline;
  const wrong = results.filter(differs);
  const silent = results.filter((result) => result.status !== "ok");
  const right = results.filter((result) => result.comparisons.length && !differs(result));
  const sentences = [
    wrong.length && `${names(wrong)} ${wrong.length > 1 ? "differ" : "differs"} from ${against}.`,
    ...(steps > 1 ? wrong.map((result) => parting(result, prompt ? "token" : "step")) : []),
    silent.length && `${names(silent)} gave no result.`,
    right.length && `${names(right)} ${right.length > 1 ? "agree" : "agrees"} with ${against}.`,
  ];
  // Either side of a mismatch may be the wrong one, unless that side is the reference or is no device.
  const isSuspect = wrong.length > 0 && !/^(ref|expected|ort:.*|torch:.*)$/i.test(baseline);
  const suspects = [...[...wrong, ...silent].map(({ device }) => device), ...(isSuspect ? [baseline] : [])];
  return verdict(
    word,
    { match: "Match", mismatch: "Mismatch", error: "No result" }[word],
    h("p", sentences.filter(Boolean).join(" ") || "Only the baseline was run."),
    suspects.map((device) => followUp(job, "triage", device, "primary")),
    wrong.filter(isNarrow).map(({ device }) => followUp(job, "mend", device)),
  );
}

function matrix({ outputs, results, steps }, cell) {
  const header = (output) => [h("span.name", output.name), h("small", `${output.datatype} ${shape(output.shape)}`)];
  function row(result) {
    const device = h(
      "th",
      { scope: "row" },
      h("span.whole", result.device === "expected" ? "Expected outputs" : result.device),
      result.emulated && badge("emulated"),
      result.precision && result.precision !== (result.device.split("@")[1] ?? "f32") && badge(result.precision),
      steps > 1 && result.status === "ok" && badge(`step ${result.step}`),
      h("small", options(result.options ?? {})),
      h("small", repeats(result)),
      h("small", result.seconds != null && duration(result.seconds)),
    );
    if (result.comparisons.length) return [device, ...result.comparisons.map((c, n) => cell(result, c, n))];
    const text = result.error ? [badge(result.status), h("pre", result.error)] : outputs.length ? "baseline" : "ran";
    return [device, h("td.muted", { colspan: outputs.length || 1 }, text)];
  }
  return table(["Device", ...(outputs.length ? outputs.map(header) : [""])], results.map(row), "matrix");
}

/** Every diff runs a device twice, which is not worth a word. */
const repeats = ({ repeats: runs, mismatched_repeats: wrong }) =>
  runs > 2 && (wrong ? `wrong on ${count(wrong)} of ${count(runs)} runs` : `right on all ${count(runs)} runs`);

function cellText({
  match,
  mismatched,
  total,
  disagreement,
  max_abs_error: most,
  relative_error: error,
  healthy_error: healthy,
}) {
  const extent = match
    ? most
      ? `within ${figure(most)}`
      : "exact"
    : (disagreement ?? `${count(mismatched)} of ${count(total)}`);
  return [
    h("strong", match ? "✓ match" : "✕ mismatch"),
    h("small", extent),
    healthy != null &&
      error != null && [h("small", `relative error ${figure(error)}`), h("small", `healthy level ${figure(healthy)}`)],
  ];
}

/** A sweep stops at the first inputs that fail, so all but the last matched. */
function sweep({ swept, verdict: word }) {
  function row({ shapes, padding }, n) {
    const inputs = Object.entries(shapes).map(([name, sizes]) =>
      h("div", h("span.name", name), " ", h("span.whole", shape(sizes))),
    );
    const outcome = n === swept.length - 1 ? word : "match";
    const isShown = n === (word === "match" ? 0 : swept.length - 1);
    return [
      inputs.length ? inputs : "as given",
      padding ?? "none",
      [badge(outcome, outcome === "error" ? "no result" : outcome), isShown && " shown here"],
    ];
  }
  return card(
    `The sweep tried ${plural(swept.length, "set")} of inputs`,
    table(["Inputs", "Padding", "Result"], swept.map(row)),
  );
}
