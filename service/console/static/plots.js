// Plotly, in the page's colours. It is large, so it is loaded by the first plot.

import { h } from "./dom.js";

const CONFIG = { displayModeBar: false, showTips: false, doubleClick: false };
const draws = new WeakMap();
let loading = null;

function loadPlotly() {
  loading ??= new Promise((resolve, reject) => {
    if (window.Plotly) return resolve();
    const onerror = () => {
      loading = null;
      reject(new Error("The plotting library could not be loaded."));
    };
    document.head.append(h("script", { src: "console/plotly.js", onload: resolve, onerror }));
  });
  return loading;
}

export const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

/** Plotly reads some tags in its labels. */
export const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

export const axis = (text, more = {}) => ({
  title: { text, standoff: 10 },
  gridcolor: colour("line"),
  linecolor: colour("muted"),
  showline: false,
  zeroline: false,
  ticklabelstandoff: 4,
  automargin: true,
  fixedrange: true,
  ...more,
});

/** `figure` gives {data, layout}, and is called again when the theme or the width changes. */
export async function plot(label, height, figure, events = {}) {
  await loadPlotly();
  const element = h("div.plot", { role: "img", "aria-label": label });
  element.style.height = `${height}px`;
  let drawn = false;
  const draw = () => {
    const { data, layout } = figure();
    Plotly.react(element, data, { ...common(), width: element.clientWidth, height, ...layout }, CONFIG);
    if (!drawn) for (const event of Object.entries(events)) element.on(...event);
    drawn = true;
  };
  const watcher = new ResizeObserver(() => {
    if (element.isConnected) return draw();
    if (!drawn) return;
    watcher.disconnect();
    Plotly.purge(element);
  });
  watcher.observe(element);
  draws.set(element, draw);
  return element;
}

const common = () => ({
  margin: { l: 8, r: 8, t: 8, b: 8, pad: 2 },
  paper_bgcolor: "transparent",
  plot_bgcolor: "transparent",
  font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: colour("muted") },
  legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
  hoverlabel: { bgcolor: colour("card"), bordercolor: colour("muted"), font: { color: colour("text") } },
});

document.addEventListener("theme", () => document.querySelectorAll(".plot").forEach((each) => draws.get(each)()));
