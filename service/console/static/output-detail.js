// One output of one device: its figures, its values, and pictures of its errors.

import { h } from "./dom.js";
import { count, figure, percent, plural, shape } from "./format.js";
import { heatMap } from "./heat-map.js";
import { histogram } from "./histogram.js";
import { values } from "./values.js";
import { card, empty, facts } from "./widgets.js";

const FIGURES = [
  ["relative_error", "relative error", figure],
  ["cosine", "cosine", nearOne],
  ["top1_agreement", "top-1 agreement", percent],
  ["top5_agreement", "top-5 agreement", percent],
  ["kl_divergence", "KL divergence", figure],
  ["max_abs_error", "max absolute error", figure],
  ["max_rel_error", "max relative error", figure],
  ["relative_l2", "relative L2", figure],
];

/** Three digits would show most cosines as 1. */
function nearOne(value) {
  return String(Math.trunc(value * 1e6) / 1e6);
}

export function outputDetail(path, diff, { device, step }, comparison, output) {
  const title = `${output.name} on ${device}${diff.steps > 1 ? ` at step ${step}` : ""}`;
  if (comparison.disagreement) {
    return card(title, empty("No elements can be compared", `It has ${comparison.disagreement}.`));
  }
  if (!comparison.total) return card(title, empty("The output is empty", `Its shape is ${shape(output.shape)}.`));
  const pair = { path, query: { device, output: output.name }, output, comparison };
  const listing = values(pair, diff.baseline, (slice) => map.show(slice));
  const map = heatMap(pair, listing.follow);
  const given = FIGURES.filter(([key]) => comparison[key] != null);
  return [
    card(
      title,
      facts({
        mismatched: `${count(comparison.mismatched)} of ${plural(comparison.total, "element")}`,
        where: comparison.where ?? null,
        ...Object.fromEntries(given.map(([key, label, spell]) => [label, spell(comparison[key])])),
        "NaN on one side": comparison.nan_mismatched ? count(comparison.nan_mismatched) : null,
        tolerance: comparison.tolerance,
      }),
      besideHealthy(device, comparison),
    ),
    h("div.columns.even", card("Values", listing.element), card("Error map", map.element)),
    !["BOOL", "BYTES"].includes(output.datatype) && card("Error histogram", histogram(pair)),
  ];
}

/** The device's relative error and that of honest rounding, as bars on one linear scale. */
function besideHealthy(device, { match, relative_error: error, healthy_error: healthy }) {
  if (typeof error !== "number" || !healthy) return null;
  function bar(label, value, tone) {
    const length = h(`span.bar.${tone}`);
    length.style.width = `${(100 * value) / Math.max(error, healthy)}%`;
    return [h("span", label), h("span.track", length), h("strong", figure(value))];
  }
  return [
    h("div.gauge", bar(device, error, match ? "good" : "bad"), bar("Honest rounding", healthy, "")),
    h("p.muted", `The relative error is ${figure(error / healthy)} times what a healthy device has at this precision.`),
  ];
}
