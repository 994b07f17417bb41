// The server sends values as text, and they stay text: a JavaScript number would round a 64-bit integer.

import { canGet, get } from "./api.js";
import { fill, h } from "./dom.js";
import { count, shape } from "./format.js";
import { check, loader, table } from "./widgets.js";

const PAGE = 16;
const FLOATS = ["FP16", "BF16", "FP32", "FP64"];

export function values({ path, query, output, comparison }, baseline) {
  const url = `${path}/values`;
  const asked = { ...query, start: 0, mismatched: !comparison.match, pairs: false };
  const [rows, place] = [h("div"), h("span.muted")];
  const load = loader(rows);
  const [previous, next] = [["Previous", -PAGE], ["Next", PAGE]].map(([label, step]) =>
    h("button", { disabled: true, onclick: () => show({ start: Math.max(asked.start + step, 0) }) }, label),
  );

  function show(changes) {
    const { start } = Object.assign(asked, changes);
    load(async (isLatest) => {
      const page = await get(url, asked);
      if (!isLatest()) return;
      fill(place, `${count(start + 1)}–${count(start + page.rows.length)} of ${count(page.total)}`);
      previous.disabled = start === 0;
      next.disabled = start + PAGE >= page.total || !canGet(url, { ...asked, start: start + PAGE });
      return table(["Index", baseline, ...page.devices], page.rows.map(row), "values");
    });
  }

  const option = (label, key) =>
    check(label, { checked: asked[key], onchange: (event) => show({ [key]: event.target.checked, start: 0 }) });
  show({});
  return [
    h(
      "div.row",
      !comparison.match && option("Only mismatches", "mismatched"),
      FLOATS.includes(output.datatype) && output.shape.at(-1) === 2 && option("As complex pairs", "pairs"),
    ),
    rows,
    h("div.row", previous, next, place),
  ];
}

const row = ({ index, expected, actual, wrong }) => [
  h("td.muted", shape(index)),
  expected,
  ...actual.map((value, n) => (wrong[n] ? h("mark", { title: "mismatch" }, value) : value)),
];
