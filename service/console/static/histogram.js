import { get } from "./api.js";
import { h } from "./dom.js";
import { count, figure } from "./format.js";
import { axis, colour, plot } from "./plots.js";
import { later } from "./widgets.js";

export const histogram = ({ path, query }) =>
  later(async () => {
    const found = await get(`${path}/histogram`, query);
    const hasBars = [...found.tolerated, ...found.mismatched].some(Boolean);
    return [
      hasBars && (await plot("How many elements have each size of error", 240, () => bars(found))),
      h(
        "p.muted",
        `Exactly equal: ${count(found.equal)}.`,
        found.not_finite > 0 && ` With a NaN or an infinity that differs: ${count(found.not_finite)}.`,
      ),
    ];
  });

function bars({ edges, tolerated, mismatched }) {
  const width = edges[1] - edges[0];
  const starts = edges.slice(0, -1);
  const series = (name, counts, marker) => ({
    type: "bar",
    name,
    x: starts.map((edge) => edge + width / 2),
    y: counts.map((n) => n || null), // a log scale has no 0
    marker,
    opacity: 0.8,
    customdata: starts.map((edge) => `${figure(10 ** edge)} to ${figure(10 ** (edge + width))}`),
    hovertemplate: "%{y} with an error of %{customdata}<extra></extra>",
  });
  const range = [edges[0] - 2 * width, edges.at(-1) + 2 * width]; // Plotly drops a label at the very edge
  const most = Math.max(...tolerated, ...mismatched);
  const scale =
    most > 30 ? { type: "log", dtick: 1, range: [-0.3, Math.log10(most) + 0.3] } : { dtick: Math.ceil(most / 5) };
  const step = Math.ceil((edges.at(-1) - edges[0]) / 8);
  return {
    data: [
      series("within tolerance", tolerated, { color: colour("accent") }),
      series("mismatched", mismatched, { color: colour("fault") }),
    ],
    layout: {
      showlegend: true,
      barmode: "overlay",
      bargap: 0.1,
      xaxis: axis("absolute error", { range, dtick: step, tickprefix: "1e", tickformat: "d" }),
      yaxis: axis("elements", scale),
    },
  };
}
