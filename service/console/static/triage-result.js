import { choiceOf } from "./answers.js";
import { get, jobPath } from "./api.js";
import { field, select } from "./controls.js";
import { depthPlot } from "./depth.js";
import { fill, h } from "./dom.js";
import { duration, list, options, plural } from "./format.js";
import { graph } from "./graph.js";
import { followUp } from "./job-actions.js";
import { reproducer } from "./reproducer.js";
import { card, facts, later, notices, table, verdict } from "./widgets.js";
import { prose } from "./wording.js";

const NAMED = 4;
const FAILURES = ["invalid", "unsupported", "crashed", "timeout"];
const DOUBTS = { expected: "expected outputs differ", baseline: "faulty baseline", reference: "reference differs" };

/** Why a triage that blames no layer is still no clean bill, in a few words. */
export const doubtOf = ({ faults, outlier, complete }) =>
  !faults.length && (DOUBTS[outlier] ?? (!complete && "unfinished"));

export async function triageResult(job) {
  const { result } = job;
  const { drawings } = await get(`${jobPath(job.id)}/graph`);
  const detail = h("div.columns.even");
  const show = (n) => fill(detail, faultDetail(job, result.faults[n], drawings[n]));
  if (result.faults.length) show(0);
  const choice = select(
    result.faults.map((fault, n) => [n, `${n + 1}. ${layersOf(fault)}`]),
    0,
    {
      onchange: () => show(choice.value),
    },
  );
  const needsF32 = result.finding === "precision" || result.precision?.mends;
  return [
    verdict(
      doubtOf(result) ? "doubtful" : result.finding,
      headline(result, job.request?.baseline),
      [
        h("p", prose(result.explanation)),
        result.wrong_token && h("p", choiceOf(result.wrong_token)),
        h("p.muted", circumstances(result)),
      ],
      result.outlier === "baseline" && followUp(job, "triage", job.request?.baseline, "primary"),
      needsF32 && followUp(job, "mend", job.device, "primary"),
    ),
    notices([...result.notes, ...advice(result)]),
    result.faults.length > 1 && field(`${result.faults.length} faults were found`, choice),
    detail,
    result.depth.length > 0 &&
      card(
        "Error along the network",
        later(() => depthPlot(result)),
      ),
  ];
}

function circumstances({ trials, seconds, computed_in: precision, options: given = {}, first_mismatch_step: step }) {
  const parts = [
    `${plural(trials, "trial")} in ${duration(seconds)}`,
    precision && precision !== "f32" && `computed in ${precision}`,
    options(given) && `with ${options(given)}`,
    step > 0 && `first wrong at step ${step}`,
  ];
  return parts.filter(Boolean).join(" · ");
}

function layersOf({ layers }) {
  const more = layers.length > NAMED ? [`${layers.length - NAMED} more`] : [];
  return list([...layers.slice(0, NAMED), ...more]) || "the model";
}

function headline({ finding, device, outlier, complete, faults: [first] }, baseline) {
  const odd = {
    expected: `Your expected outputs differ from both ${device} and the reference`,
    baseline: `${baseline ?? "The baseline"} is wrong, and ${device} is right`,
    reference: `${device} agrees with your expected outputs, and the reference does not`,
  };
  if (!first && odd[outlier]) return odd[outlier];
  if (!first && !complete) return `The time ran out before a fault was found on ${device}`;
  if (!first) return finding === "none" ? `No fault on ${device}` : `Only rounding on ${device}`;
  const layers = layersOf(first);
  return {
    precision: `${layers} ${first.layers.length > 1 ? "need" : "needs"} f32 on ${device}`,
    op: `${device} computes ${layers} wrongly`,
    interaction: `${device} is wrong where ${layers} meet`,
    crash: `${device} ${first.cause === "timeout" ? "hangs" : "fails"} on ${layers}`,
    conversion: `The converter ${FAILURES.includes(first.cause) ? `fails on ${layers}` : `gets ${layers} wrong`}`,
    unsupported: `${device} cannot compile ${layers}`,
  }[finding];
}

function advice({ precision, varies, workaround }) {
  return [
    workaround && `The model is right with ${options(workaround)}.`,
    varies && "The device's outputs vary from run to run.",
    precision?.first_overflow && `The first layer to overflow or make a NaN is ${precision.first_overflow}.`,
    precision?.keep_in_f32.length &&
      `Keep in f32: ${precision.keep_in_f32.join(", ")}${precision.mends ? " (tried: the model then matches)" : ""}`,
  ].filter(Boolean);
}

/** The layers of a converted model, each beside the operator of the original that it comes from. */
function sources({ layers, sources: operators = [], converter }) {
  const rows = layers.map((layer, n) => [h("span.name", layer), operators[n] && h("code.name", operators[n])]);
  return operators.some(Boolean) && table([converter ? "Operator" : "Layer", "In the original model"], rows);
}

const faultDetail = (job, fault, drawing) => [
  drawing?.boxes.length > 0 && card(fault.converter ? "What the converter made" : "Around the fault", graph(drawing)),
  card(
    "The fault",
    fault.explanation !== job.result.explanation && h("p", prose(fault.explanation)),
    facts({
      ops: [...new Set(fault.ops)].join(", ") || null,
      "in the body of": fault.inside?.join(" › ") || null,
      cause: fault.cause.replaceAll("_", " "),
      converter: fault.converter,
      "hidden by a second error on": fault.cancelled_by,
      where: fault.where ?? null,
      signal: fault.signal,
      "shows only with": fault.needs.length ? list(fault.needs) : null,
      reproducer: fault.reproducer_layers && plural(fault.reproducer_layers, "layer"),
    }),
    sources(fault),
    fault.baseline && h("p", prose(fault.baseline.sentence)),
    fault.caveat && h("p", prose(fault.caveat)),
    h("p.muted", prose(fault.basis)),
    fault.error && h("pre", fault.error),
    reproducer(job, fault),
  ),
];
