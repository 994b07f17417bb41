// A slice has for each axis an index, a range to plot (two at most), or * for the worst along it.

import { isSaved, savedReplies } from "./api.js";
import { field, select } from "./controls.js";
import { fill, h } from "./dom.js";

const MODES = [
  ["plot", "plot"],
  ["index", "at index"],
  ["worst", "worst of all"],
];

const modeOf = (part) => (part.includes(":") ? "plot" : part === "*" ? "worst" : "index");

/** Gives the element, `set` for the slice that is shown, and `zoom` for one that was dragged out. */
export function slicePicker(url, query, shape, show) {
  return isSaved ? amongSaved(url, query, show) : anySlice(shape, show);
}

function amongSaved(url, query, show) {
  const slices = savedReplies(url, query).map((entry) => entry.query.slice);
  const choice = select(slices, slices[0], { onchange: () => show(choice.value) });
  const element = h(
    "div.row.picker",
    field("Slice (* is the worst along an axis)", choice),
    reset(() => show(choice.value)),
  );
  return { element, set: (slice) => (choice.value = slice), zoom() {} };
}

const reset = (onclick) => h("button", { onclick }, "Reset zoom");

function anySlice(shape, show) {
  let parts = [];
  const text = h("input.slice", { spellcheck: "false", onchange: () => show(text.value.replaceAll(" ", "")) });

  function change(axis, part) {
    parts[axis] = part;
    const plotted = parts.flatMap((each, n) => (n !== axis && modeOf(each) === "plot" ? [n] : []));
    if (modeOf(part) === "plot" && plotted.length > 1) parts[plotted.at(-1)] = "0";
    show(parts.join(","));
  }

  const controls = shape.map((size, axis) => size > 1 && axisControl(axis, size, (part) => change(axis, part)));
  const whole = () => show(parts.map((part) => (modeOf(part) === "plot" ? ":" : part)).join(","));
  return {
    element: shape.length > 0 && [
      h(
        "div.axes",
        controls.map((control) => control && control.element),
      ),
      h("div.row.picker", field("Slice", text), reset(whole), h("span.muted", "Drag to zoom.")),
    ],
    set(slice) {
      text.value = slice;
      parts = slice.split(",");
      controls.forEach((control, axis) => control && control.set(parts[axis]));
    },
    zoom: show,
  };
}

function axisControl(axis, size, change) {
  const changed = () => change({ plot: ":", index: index.value, worst: "*" }[mode.value]);
  const mode = select(MODES, "plot", { "aria-label": `Axis ${axis}`, onchange: changed });
  const shown = h("output");
  const index = h("input", {
    type: "range",
    max: size - 1,
    value: 0,
    "aria-label": `Index on axis ${axis}`,
    oninput: () => fill(shown, index.value),
    onchange: changed,
  });
  const slider = h("span.slider", index, shown);
  return {
    element: h("div.axis", h("small", `Axis ${axis} · ${size}`), h("div.slider", mode, slider)),
    set(part) {
      mode.value = modeOf(part);
      slider.hidden = mode.value !== "index";
      if (!slider.hidden) fill(shown, (index.value = part));
    },
  };
}
