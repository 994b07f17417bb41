import { get } from "./api.js";
import { h } from "./dom.js";
import { figure, plural } from "./format.js";
import { axis, plot } from "./plots.js";
import { slicePicker } from "./slice-picker.js";
import { loader } from "./widgets.js";

// Viridis has neither red nor white, and keeps its order for every kind of colour blindness.
const SCALE = ["#440154", "#46327e", "#365c8d", "#277f8e", "#1fa187", "#4ac16d", "#a0da39", "#fde725"];
const NOT_FINITE = "#ffffff";
// Without a gap between cells, or with its own colour bar, Plotly sets style attributes, which the policy forbids.
const UNSTYLED = { type: "heatmap", xgap: 0.001, showscale: false, hoverongaps: false };

export function heatMap({ path, query, output }) {
  const url = `${path}/heatmap`;
  const picture = h("div.stack");
  const load = loader(picture);
  const picker = slicePicker(url, query, output.shape, show);

  function show(slice) {
    load(async (isLatest) => {
      const map = await get(url, slice === undefined ? query : { ...query, slice });
      if (isLatest()) picker.set(map.slice);
      const zoom = (ranges) => ranges && zoomed(map, ranges) !== map.slice && picker.zoom(zoomed(map, ranges));
      const label = `The absolute error of ${output.name}, slice ${map.slice}`;
      const height = map.rows ? 400 : 130;
      return [await plot(label, height, () => traces(map), { plotly_relayout: zoom }), legend(map), caption(map)];
    });
  }

  show();
  return [picker.element, picture];
}

/** The slice that a dragged box covers. */
function zoomed(map, ranges) {
  const parts = map.slice.split(",");
  for (const [side, name] of [[map.rows, "yaxis"], [map.columns, "xaxis"]]) {
    const ends = [ranges[`${name}.range[0]`], ranges[`${name}.range[1]`]];
    if (!side || ends[0] === undefined) continue;
    const start = Math.min(Math.max(Math.round(Math.min(...ends)), side.start), side.stop - 1);
    parts[side.axis] = `${start}:${Math.min(Math.round(Math.max(...ends)) + 1, side.stop)}`;
  }
  return parts.join(",");
}

function traces({ rows, columns, error, mismatched }) {
  const place = (letter, side) => ({
    [`${letter}0`]: side ? side.start + (side.step - 1) / 2 : 0,
    [`d${letter}`]: side?.step ?? 1,
  });
  const grid = { ...UNSTYLED, ...place("x", columns), ...place("y", rows), customdata: mismatched };
  const where = `[${[rows && "%{y:d}", columns && "%{x:d}"].filter(Boolean).join(", ")}]`;
  const hover = (what) => `${where}<br>${what}<br>%{customdata} mismatched<extra></extra>`;
  const sizes = {
    ...grid,
    z: error,
    zmin: 0,
    zmax: largest(error) || 1,
    colorscale: SCALE.map((shade, n) => [n / (SCALE.length - 1), shade]),
    hovertemplate: hover("error %{z:.3~g}"),
  };
  const gaps = {
    ...grid,
    z: error.map((row) => row.map((cell) => (cell === null ? 1 : null))),
    colorscale: [[0, NOT_FINITE], [1, NOT_FINITE]],
    hovertemplate: hover("NaN or infinity"),
  };
  return {
    data: hasGaps(error) ? [sizes, gaps] : [sizes],
    layout: { xaxis: sideAxis(columns), yaxis: { ...sideAxis(rows), autorange: "reversed" } },
  };
}

const largest = (error) => Math.max(...error.map((row) => Math.max(...row)));

const hasGaps = (error) => error.some((row) => row.includes(null));

function sideAxis(side) {
  if (!side) return { visible: false, fixedrange: true };
  const ticks = side.stop - side.start <= 10 ? { dtick: 1 } : {};
  return axis(`axis ${side.axis}`, { fixedrange: false, showgrid: false, showline: true, mirror: true, ...ticks });
}

function legend({ error }) {
  const swatch = h("span.swatch");
  swatch.style.background = largest(error) ? `linear-gradient(to right, ${SCALE})` : SCALE[0];
  return h(
    "div.row.muted",
    h("span.check", "Absolute error: 0", swatch, largest(error) > 0 && figure(largest(error))),
    hasGaps(error) && h("span", "White: a NaN or an infinity differs."),
  );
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
