import { h } from "./dom.js";
import { figure } from "./format.js";
import { axis, colour, plain, plot } from "./plots.js";

export async function depthPlot({ depth, layers }) {
  return [
    await plot("The error at a sample of the layers, from the inputs to the outputs", 280, () => lines(depth, layers)),
    h(
      "p.muted",
      `One run with ${depth.length} layers as outputs. A fault that needs a fusion or a layout may not show in it.`,
    ),
  ];
}

function lines(points, blamed) {
  // A log scale has no place for no error, nor for one without a size, so each gets a labelled line of its own.
  const logs = points.filter((point) => point.relative_l2).map((point) => Math.log10(point.relative_l2));
  const [low, high] = [Math.floor(Math.min(-6, ...logs)), Math.ceil(Math.max(0, ...logs))];
  const step = Math.ceil((high - low) / 6);
  const decades = Array.from({ length: Math.floor((high - low) / step) + 1 }, (_, n) => high - n * step);
  const [zero, sizeless] = [Math.min(decades.at(-1) - step, low - step / 2), high + step];
  const ticks = [[zero, "0"], ...decades.map((n) => [n, n ? `1e${n}` : "1"])];
  if (points.some((point) => point.relative_l2 === null)) ticks.push([sizeless, "NaN or other"]);

  const level = ({ relative_l2: error }) => (error === null ? sizeless : error ? Math.log10(error) : zero);
  const label = (point) => `${plain(point.layer)} (${point.op})<br>${figure(point.relative_l2 ?? "NaN, or no number")}`;
  const at = (chosen) => ({ x: chosen.map((point) => point.position), y: chosen.map(level) });
  const marks = (name, wanted, marker) => {
    const chosen = points.filter(wanted);
    return { ...at(chosen), name, mode: "markers", marker, hovertext: chosen.map(label), hoverinfo: "text" };
  };
  const isBlamed = (point) => blamed.includes(point.layer);
  const fault = colour("fault");
  return {
    data: [
      {
        ...at(points),
        mode: "lines",
        line: { color: colour("muted"), width: 1 },
        hoverinfo: "skip",
        showlegend: false,
      },
      marks("within tolerance", (point) => point.match && !isBlamed(point), { color: colour("accent"), size: 7 }),
      marks("mismatched", (point) => !point.match && !isBlamed(point), { color: fault, size: 7, symbol: "square" }),
      marks("at fault", isBlamed, { color: fault, size: 15, symbol: "x", line: { color: colour("text"), width: 1 } }),
    ],
    layout: {
      showlegend: true,
      xaxis: axis("layer, in order of execution", points.at(-1).position < 10 ? { dtick: 1 } : {}),
      yaxis: axis("relative L2 error", {
        tickvals: ticks.map(([value]) => value),
        ticktext: ticks.map(([, text]) => text),
        range: [zero - step / 2, Math.max(...ticks.map(([value]) => value)) + step / 2],
      }),
    },
  };
}
