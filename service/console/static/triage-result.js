import { get, jobPath } from "./api.js";
import { depthPlot } from "./depth.js";
import { fill, h } from "./dom.js";
import { duration, list, plural } from "./format.js";
import { graph } from "./graph.js";
import { reproducer } from "./reproducer.js";
import { card, facts, field, later, notices, select, verdict } from "./widgets.js";

const NAMED = 4;

export async function triageResult(job) {
  const { result } = job;
  const { drawings } = await get(`${jobPath(job.id)}/graph`);
  const detail = h("div.columns.even");
  const show = (n) => fill(detail, faultDetail(job, result.faults[n], drawings[n]));
  if (result.faults.length) show(0);
  const choice = select(result.faults.map((fault, n) => [n, `${n + 1}. ${layersOf(fault)}`]), 0, {
    onchange: () => show(choice.value),
  });
  return [
    verdict(
      result.finding,
      headline(result),
      h("p", result.explanation),
      h("p.muted", `${plural(result.trials, "trial")} in ${duration(result.seconds)}`),
    ),
    notices([...result.notes, ...advice(result)]),
    result.faults.length > 1 && field(`${result.faults.length} faults were found`, choice),
    detail,
    result.depth.length > 0 && card("Error along the network", later(() => depthPlot(result))),
  ];
}

function layersOf({ layers }) {
  const more = layers.length > NAMED ? [`${layers.length - NAMED} more`] : [];
  return list([...layers.slice(0, NAMED), ...more]) || "the model";
}

function headline({ finding, device, outlier, faults: [first] }) {
  if (!first && outlier) return `${device} is not the odd one out`;
  if (!first) return finding === "none" ? `No fault on ${device}` : `Only rounding on ${device}`;
  const layers = layersOf(first);
  return {
    precision: `${layers} ${first.layers.length > 1 ? "need" : "needs"} f32 on ${device}`,
    op: `${device} computes ${layers} wrongly`,
    interaction: `${device} is wrong where ${layers} meet`,
    crash: `${device} ${first.cause === "timeout" ? "hangs" : "fails"} on ${layers}`,
    unsupported: `${device} cannot compile ${layers}`,
  }[finding];
}

function advice({ precision, varies, workaround }) {
  return [
    workaround && `The model is right with ${Object.entries(workaround).map((pair) => pair.join("=")).join(" ")}.`,
    varies && "The device's outputs vary from run to run.",
    precision?.first_overflow && `The first layer to overflow or make a NaN is ${precision.first_overflow}.`,
    precision?.keep_in_f32.length &&
      `Keep in f32: ${precision.keep_in_f32.join(", ")}${precision.mends ? " (tried: the model then matches)" : ""}`,
  ].filter(Boolean);
}

const faultDetail = (job, fault, drawing) => [
  drawing?.boxes.length > 0 && card("Around the fault", graph(drawing)),
  card(
    "The fault",
    fault.explanation !== job.result.explanation && h("p", fault.explanation),
    facts({
      ops: [...new Set(fault.ops)].join(", ") || null,
      "in the body of": fault.inside?.join(" › ") || null,
      cause: fault.cause.replaceAll("_", " "),
      signal: fault.signal,
      "shows only with": fault.needs.length ? list(fault.needs) : null,
      reproducer: fault.reproducer_layers && plural(fault.reproducer_layers, "layer"),
    }),
    fault.baseline && h("p", fault.baseline.sentence),
    h("p.muted", fault.basis),
    fault.error && h("pre", fault.error),
    reproducer(job, fault),
  ),
];
