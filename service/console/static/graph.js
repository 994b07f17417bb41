// Draws a graph that the server has laid out.

import { h, svg } from "./dom.js";

const MARGIN = 22;
const STUB = 16;
const LETTERS = 29;
const SMALLEST_SCALE = 0.8;

export function graph({ boxes, edges }) {
  const corners = boxes.flatMap(({ x, y, width, height }) => [-0.5, 0.5].map((k) => [x + k * width, y + k * height]));
  const [[left, width], [top, height]] = [0, 1].map((n) => {
    const all = [...corners, ...edges.flat()].map((point) => point[n]);
    return [Math.min(...all) - MARGIN, Math.max(...all) - Math.min(...all) + 2 * MARGIN];
  });
  const arrow = svg(
    "marker",
    { id: "arrow", viewBox: "0 0 8 8", refX: 7, refY: 4, markerWidth: 6, markerHeight: 6, orient: "auto" },
    svg("path", { d: "M0 0 8 4 0 8z" }),
  );
  const picture = svg(
    "svg.graph",
    {
      viewBox: [left, top, width, height].join(" "),
      width,
      role: "group",
      "aria-label": "The layers around the fault",
    },
    arrow,
    edges.map((points) => svg("path.edge", { d: route(points, boxes[0].height / 2), "marker-end": "url(#arrow)" })),
    boxes.map(box),
  );
  picture.style.minWidth = `${width * SMALLEST_SCALE}px`;
  return centredOnTheFault(h("div.scroll.canvas", { tabindex: 0 }, picture));
}

/** Once it is on the page. Not scrollIntoView, which would move the page as well. */
function centredOnTheFault(canvas) {
  const watcher = new ResizeObserver(() => {
    if (!canvas.isConnected) return;
    watcher.disconnect();
    const [fault, frame] = [canvas.querySelector(".faulty"), canvas].map((each) => each.getBoundingClientRect());
    canvas.scrollBy(fault.x - frame.x + (fault.width - frame.width) / 2, fault.y - frame.y - frame.height / 2);
  });
  watcher.observe(canvas);
  return canvas;
}

/** From the bottom of one box to the top of another, running straight down beside the boxes in between. */
function route(points, half) {
  return points
    .map(([x, y], n) => {
      const leave = n < points.length - 1 ? `V${y + half}` : "";
      if (n === 0) return `M${x} ${y + half}`;
      const [fromX, fromY] = points[n - 1];
      const middle = (fromY + y) / 2;
      return `C${fromX} ${middle} ${x} ${middle - 4} ${x} ${y - half - 6}v6${leave}`;
    })
    .join("");
}

function box({ name, op, output, faulty, more_before: before, more_after: after, x, y, width, height }) {
  const kind = faulty ? "faulty" : op === "Constant" ? "weight" : "";
  const stub = (sign) => svg("path.edge.more", { d: `M0 ${(sign * height) / 2}v${sign * STUB}` });
  const detail = `${op} · ${output}`;
  return svg(
    `g.layer.${kind}`,
    { transform: `translate(${x} ${y})` },
    svg("title", `${name}\n${detail}${faulty ? "\nat fault" : ""}`),
    before && stub(-1),
    after && stub(1),
    svg("rect", { x: -width / 2, y: -height / 2, width, height, rx: 7 }),
    svg("text.label", { y: -3 }, `${faulty ? "✕ " : ""}${ending(name, LETTERS - 2 - 2 * faulty)}`),
    svg("text", { y: 13 }, detail.length > LETTERS + 3 ? `${detail.slice(0, LETTERS + 2)}…` : detail),
  );
}

/** Exported names are paths, which differ at the end. */
const ending = (name, letters) => (name.length > letters ? `…${name.slice(1 - letters)}` : name);
