// Exact, tolerated and mismatched cells have colours of their own, so that no mismatch is too small to see.

import { get } from "./api.js";
import { h } from "./dom.js";
import { figure, plural } from "./format.js";
import { axis, colour, plot } from "./plots.js";
import { slicePicker } from "./slice-picker.js";
import { loader } from "./widgets.js";

/** Each kind of cell is one trace, shaded between two of the page's colours by the logarithm of its error. */
const KINDS = [
  { name: "exact", shades: ["map-exact", "map-exact"], holds: (error, wrong) => !wrong && error === 0 },
  { name: "within tolerance", shades: ["map-near", "map-far"], holds: (error, wrong) => !wrong && error > 0 },
  { name: "mismatched", shades: ["map-wrong", "map-worst"], holds: (error, wrong) => wrong && error !== null },
  { name: "NaN or infinity", shades: ["text", "text"], holds: (error) => error === null },
];
// Without a gap between cells, or with its own colour bar, Plotly sets style attributes, which the policy forbids.
const UNSTYLED = { type: "heatmap", xgap: 0.001, showscale: false, hoverongaps: false };

/** Gives the element, and `show` for a slice. `onSlice` is told each slice that is shown. */
export function heatMap({ path, query, output }, onSlice) {
  const url = `${path}/heatmap`;
  const picture = h("div.stack");
  const load = loader(picture);
  const picker = slicePicker(url, query, output.shape, show);

  function show(slice) {
    load(async (isLatest) => {
      const map = await get(url, slice === undefined ? query : { ...query, slice });
      if (!isLatest()) return;
      picker.set(map.slice);
      onSlice(map.slice);
      const zoom = (ranges) => ranges && zoomed(map, ranges) !== map.slice && picker.zoom(zoomed(map, ranges));
      const label = `The absolute error of ${output.name}, slice ${map.slice}`;
      const [height, layers] = [map.rows ? 400 : 130, sortCells(map)];
      const hasSizes = !["BOOL", "BYTES"].includes(output.datatype);
      const drawn = await plot(label, height, () => traces(map, layers, hasSizes), { plotly_relayout: zoom });
      return [drawn, legend(layers, hasSizes), caption(map)];
    });
  }

  show();
  return { element: [picker.element, picture], show };
}

/** The slice that a dragged box covers. */
function zoomed(map, ranges) {
  const parts = map.slice.split(",");
  for (const [side, name] of [
    [map.rows, "yaxis"],
    [map.columns, "xaxis"],
  ]) {
    const ends = [ranges[`${name}.range[0]`], ranges[`${name}.range[1]`]];
    if (!side || ends[0] === undefined) continue;
    const start = Math.min(Math.max(Math.round(Math.min(...ends)), side.start), side.stop - 1);
    parts[side.axis] = `${start}:${Math.min(Math.round(Math.max(...ends)) + 1, side.stop)}`;
  }
  return parts.join(",");
}

/** The kinds that occur, each with its cells' levels and its least and greatest error. */
function sortCells({ error, mismatched }) {
  return KINDS.flatMap((kind) => {
    const own = (row, y) => row.map((cell, x) => (kind.holds(cell, mismatched[y][x] > 0) ? (cell ?? 0) : null));
    const cells = error.map(own);
    const found = cells.flat().filter((cell) => cell !== null);
    const sizes = found.some(Boolean) ? found.filter(Boolean) : [0];
    const [least, most] = [Math.min(...sizes), Math.max(...sizes)];
    const level = (cell) => (least < most ? Math.log(Math.max(cell, least) / least) / Math.log(most / least) : 0.5);
    const levels = cells.map((row) => row.map((cell) => (cell === null ? null : level(cell))));
    return found.length ? [{ ...kind, levels, least, most }] : [];
  });
}

function traces({ rows, columns, error }, layers, hasSizes) {
  const place = (letter, side) => ({
    [`${letter}0`]: side ? side.start + (side.step - 1) / 2 : 0,
    [`d${letter}`]: side?.step ?? 1,
  });
  const grid = { ...UNSTYLED, ...place("x", columns), ...place("y", rows), customdata: error, zmin: 0, zmax: 1 };
  const where = `[${[rows && "%{y:d}", columns && "%{x:d}"].filter(Boolean).join(", ")}]`;
  const trace = ({ name, shades, levels, most }) => ({
    ...grid,
    name,
    z: levels,
    colorscale: shades.map((shade, n) => [n, colour(shade)]),
    hovertemplate: `${where}<br>${name}${hasSizes && most ? "<br>error %{customdata:.3~g}" : ""}<extra></extra>`,
  });
  return {
    data: layers.map(trace),
    layout: { xaxis: sideAxis(columns), yaxis: { ...sideAxis(rows), autorange: "reversed" } },
  };
}

function sideAxis(side) {
  if (!side) return { visible: false, fixedrange: true };
  const ticks = side.stop - side.start <= 10 ? { dtick: 1 } : {};
  return axis(`axis ${side.axis}`, { fixedrange: false, showgrid: false, showline: true, mirror: true, ...ticks });
}

function legend(layers, hasSizes) {
  function item({ name, shades, least, most }) {
    const [swatch, ends] = [h("span.swatch"), shades.map((shade) => `var(--${shade})`)];
    swatch.style.background = least < most ? `linear-gradient(to right, ${ends})` : `color-mix(in srgb, ${ends})`;
    const sizes = hasSizes && most > 0 && `, off by ${[...new Set([least, most].map(figure))].join(" to ")}`;
    return h("span.check", swatch, h("span", name, sizes));
  }
  return h("div.row.muted.legend", layers.map(item));
}

function caption({ rows, columns, mismatched }) {
  const span = (rows?.step ?? 1) * (columns?.step ?? 1);
  const wrong = mismatched.flat().reduce((sum, n) => sum + n, 0);
  return h(
    "p.muted",
    `${plural(wrong, "mismatched element")} in this slice.`,
    span > 1 && ` Each cell is the worst of ${span}, which can hide fine stripes: zoom in to see them.`,
  );
}
