// How each device agrees with the baseline from step to step, or from token to token.

import { h } from "./dom.js";
import { count, figure, quoted } from "./format.js";
import { axis, colour, plain, plot } from "./plots.js";
import { card, later } from "./widgets.js";

const SYMBOLS = ["circle", "square", "diamond", "triangle-up", "cross"];

export function sequence({ results, steps, prompt }) {
  const unit = prompt ? "token" : "step";
  const followed = results.filter((result) => result.agreement?.length);
  const hasErrors = followed.some(({ agreement }) => agreement.some(({ relative_error: error }) => error > 0));
  return card(
    `Agreement at each ${unit}`,
    h(
      "p.muted",
      prompt
        ? "Every device was fed the baseline's tokens, which are counted from 0."
        : `${count(steps)} steps, counted from 0, shared one state.`,
    ),
    followed.map((result) => strip(result, unit)),
    hasErrors && later(() => plot(`The relative error at each ${unit}`, 240, () => lines(followed, unit))),
    hasErrors && h("p.muted", `A ${unit} with no point is exact, or has an error that is no number.`),
  );
}

function strip({ device, agreement, answer }, unit) {
  function cell({ step, match, relative_error: error }) {
    const token = answer?.tokens[step];
    const choice = token && token.outcome !== "same" && `chooses ${quoted(token.actual)}`;
    const title = [`${unit} ${step}`, match ? "match" : "mismatch", choice, error != null && `error ${figure(error)}`];
    const tone = token?.outcome === "wrong" ? "bad.solid" : !match ? "bad" : choice ? "warn" : "good";
    return h(
      `li.${tone}`,
      { title: title.filter(Boolean).join(" · ") },
      !match && "✕ ",
      token ? quoted(token.expected).slice(1, -1) || "∅" : step,
    );
  }
  const right = agreement.filter(({ match }) => match).length;
  return h(
    "div.stack",
    h("h3", device, h("span.muted", ` matches at ${count(right)} of ${count(agreement.length)}`)),
    h("ol.strip", { "aria-label": `Agreement of ${device}`, tabindex: 0 }, agreement.map(cell)),
  );
}

/** A log scale has no place for an exact step, so that is left out, as is one whose error is no number. */
function lines(results, unit) {
  function traces({ device, agreement }, n) {
    const series = (key) => ({
      x: agreement.map(({ step }) => step),
      y: agreement.map((each) => (each[key] > 0 ? Math.log10(each[key]) : null)),
    });
    const tones = agreement.map(({ match }) => colour(match ? "accent" : "fault"));
    const error = {
      ...series("relative_error"),
      name: plain(device),
      mode: "lines+markers",
      line: { color: colour("muted"), width: 1 },
      marker: { color: tones, size: 8, symbol: SYMBOLS[n % SYMBOLS.length] },
      hovertext: agreement.map((each) => `${unit} ${each.step}: ${figure(each.relative_error)}`),
      hoverinfo: "text",
    };
    const line = { color: colour("accent"), width: 1.5, dash: "dash" };
    const healthy = {
      ...series("healthy_error"),
      name: `honest rounding for ${plain(device)}`,
      mode: "lines",
      line,
      hoverinfo: "skip",
    };
    return [error, healthy].filter(({ y }) => y.some((level) => level !== null));
  }
  const data = results.flatMap(traces);
  const levels = data.flatMap(({ y }) => y).filter((level) => level !== null);
  const [low, high] = [levels.reduce((a, b) => Math.min(a, b)), levels.reduce((a, b) => Math.max(a, b))];
  const last = Math.max(...results.map(({ agreement }) => agreement.length - 1));
  const range = [Math.floor(low) - 0.2, Math.floor(high) + 1.2];
  return {
    data,
    layout: {
      showlegend: true,
      xaxis: axis(unit, { range: [-0.5, last + 0.5], ...(last < 10 && { dtick: 1 }) }),
      yaxis: axis("relative error", {
        range,
        dtick: Math.ceil((range[1] - range[0]) / 6),
        tickprefix: "1e",
        tickformat: "d",
      }),
    },
  };
}
