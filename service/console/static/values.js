// The server sends values as text, and they stay text: a JavaScript number would round a 64-bit integer.

import { canGet, get, isSaved, NOT_SAVED, savedReplies } from "./api.js";
import { check } from "./controls.js";
import { fill, h } from "./dom.js";
import { count, element as spell, shape } from "./format.js";
import { empty, loader, problem, table } from "./widgets.js";

const PAGE = 16;
const FLOATS = ["FP16", "BF16", "FP32", "FP64"];

/** Gives the element, and `follow` for the slice that the map shows. A jump to an index moves the map by `onSlice`. */
export function values({ path, query, output, comparison }, baseline, onSlice) {
  const url = `${path}/values`;
  const asked = { ...query, start: 0, mismatched: !comparison.match, pairs: false, slice: null };
  const [rows, place, complaint] = [h("div"), h("span.muted"), h("div.stack")];
  const load = loader(rows);
  const [previous, next] = [
    ["Previous", -PAGE],
    ["Next", PAGE],
  ].map(([label, step]) =>
    h("button", { disabled: true, onclick: () => show({ start: Math.max(asked.start + step, 0) }) }, label),
  );
  const option = (label, change) =>
    check(label, { onchange: (event) => show({ ...change(event.target.checked), start: 0 }) });
  const boxes = {
    mismatched: option("Only mismatches", (mismatched) => ({ mismatched })),
    slice: option("Only the map's slice", (isOn) => ({ slice: isOn ? mapped : null })),
    pairs: option("As complex pairs", (pairs) => ({ pairs })),
  };
  let mapped = null;

  function show(changes, index = null) {
    Object.assign(asked, changes);
    for (const [key, box] of Object.entries(boxes))
      box.control.checked = key === "slice" ? asked.slice !== null : asked[key];
    fill(complaint);
    load(async (isLatest) => {
      const page = await get(url, index && !isSaved ? { ...asked, index: String(index) } : asked);
      if (!isLatest()) return;
      const start = (asked.start = page.start);
      fill(
        place,
        page.rows.length > 0 && `${count(start + 1)}–${count(start + page.rows.length)} of ${count(page.total)}`,
      );
      previous.disabled = start === 0;
      next.disabled = start + PAGE >= page.total || !canGet(url, { ...asked, start: start + PAGE });
      if (!page.rows.length) return empty("No mismatch in this slice");
      const headers = ["Index", baseline, ...page.devices];
      return table(
        headers,
        page.rows.map((each) => row(each, output.datatype, index)),
        "values",
      );
    });
  }

  function jump(event) {
    event.preventDefault();
    try {
      const index = readIndex(target.value, asked.pairs ? output.shape.slice(0, -1) : output.shape);
      const changes = isSaved
        ? savedPageOf(index)
        : { mismatched: false, slice: asked.slice && sliceWith(asked.slice, index) };
      show(changes, index);
      if (changes.slice && changes.slice !== mapped) onSlice((mapped = changes.slice));
    } catch (error) {
      fill(complaint, problem(error));
    }
  }

  function savedPageOf(index) {
    const pages = savedReplies(url, { ...query, pairs: asked.pairs });
    const found = pages.find(({ reply }) => reply.rows.some((each) => String(each.index) === String(index)));
    if (!found) throw new Error(NOT_SAVED);
    return found.query;
  }

  function follow(slice) {
    const isFollowing = slice !== mapped && (mapped === null || asked.slice !== null);
    mapped = slice;
    if (isFollowing) show({ slice, start: 0 });
  }

  const target = h("input.code", {
    "aria-label": "Index",
    required: true,
    placeholder: output.shape.map(() => 0).join(", "),
  });
  const element = [
    h(
      "div.row",
      !comparison.match && boxes.mismatched,
      comparison.total > 1 && boxes.slice,
      FLOATS.includes(output.datatype) && output.shape.at(-1) === 2 && boxes.pairs,
    ),
    rows,
    h("div.row", previous, next, place),
    comparison.total > PAGE && [h("form.row.jump", { onsubmit: jump }, target, h("button", "Go to index")), complaint],
  ];
  return { element, follow };
}

function readIndex(text, sizes) {
  const index = text
    .split(/[\s,()[\]]+/)
    .filter(Boolean)
    .map(Number);
  if (index.length !== sizes.length || !index.every((n, axis) => Number.isInteger(n) && n >= 0 && n < sizes[axis])) {
    throw new Error(`That is no index of the shape ${shape(sizes)}. Give a whole number from 0 for each axis.`);
  }
  return index;
}

/** The slice that is most like this one, and holds the index. */
function sliceWith(slice, index) {
  function moved(part, axis) {
    if (part === "*" || axis >= index.length) return part;
    if (!part.includes(":")) return index[axis];
    const [start, stop] = part.split(":");
    return index[axis] >= Number(start) && index[axis] < Number(stop || Infinity) ? part : ":";
  }
  return slice.split(",").map(moved).join(",");
}

const row = ({ index, expected, actual, wrong }, datatype, sought) => [
  h("td.muted", { "aria-current": String(index) === String(sought) && "true" }, shape(index)),
  spell(expected, datatype),
  ...actual.map((value, n) =>
    wrong[n] ? h("mark", { title: "mismatch" }, spell(value, datatype)) : spell(value, datatype),
  ),
];
