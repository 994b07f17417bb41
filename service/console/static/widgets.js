import { mayPass } from "./api.js";
import { fill, h } from "./dom.js";
import { prose } from "./wording.js";

const TONES = {
  good: ["match", "none", "pass", "done", "rounding", "mended", "not_needed"],
  bad: ["mismatch", "precision", "op", "interaction", "conversion", "crash", "crashed", "wrong", "failed"],
  warn: ["error", "unsupported", "timeout", "fallback", "undefined", "emulated", "doubtful"],
  busy: ["running", "queued"],
};
const REFRESH_MS = 1500;

export const toneOf = (word) => Object.keys(TONES).find((tone) => TONES[tone].includes(word)) ?? "";

export const badge = (word, text = word) => h(`span.badge.${toneOf(word)}`, text);

export const heading = (title, detail, ...actions) =>
  h("div.heading", h("div", h("h1", title), detail && h("p.muted", detail)), h("div.row", actions));

export const card = (title, ...content) => h("section.card", title && h("h2", title), content);

export const empty = (title, ...advice) => h("div.empty", h("strong", title), h("p.muted", advice));

export const problem = (error) => h("p.notice.bad", { role: "alert" }, prose(error.message));

export const notices = (texts) => texts.map((text) => h("p.notice.warn", prose(text)));

/** The actions stand beside the words. */
export const verdict = (word, title, detail, ...actions) =>
  h(`section.verdict.${toneOf(word)}`, { role: "status" }, h("div", h("h2", title), detail), h("div.row", actions));

export const facts = (entries) =>
  h(
    "dl.facts",
    Object.entries(entries).map(([name, value]) => value != null && h("div", h("dt", name), h("dd", value))),
  );

export const chips = (items) =>
  h(
    "ul.chips",
    items.map((item) => h("li", item)),
  );

/** A cell is any content, or a td or th. */
export function scrollingTable(headers, rows, classes = "") {
  const cell = (tag) => (content) => (content instanceof HTMLTableCellElement ? content : h(tag, content));
  return h(
    "div.scroll",
    { tabindex: 0 },
    h(
      `table.${classes}`,
      h("thead", h("tr", headers.map(cell("th")))),
      h(
        "tbody",
        rows.map((row) => h("tr", row.map(cell("td")))),
      ),
    ),
  );
}

/** Where its columns do not fit, each row becomes a block of labelled cells: a number that is cut off reads as another. */
export function table(headers, rows, classes = "") {
  const frame = scrollingTable(headers, rows, classes);
  const element = frame.firstChild;
  const labels = [...element.tHead.rows[0].cells].map((cell) => cell.firstChild?.textContent ?? "");
  for (const cell of element.querySelectorAll("td:not([colspan])")) cell.dataset.label = labels[cell.cellIndex];
  let width = 0;
  const fit = () => {
    if (width === frame.clientWidth) return;
    width = frame.clientWidth;
    element.classList.remove("stacked");
    element.classList.toggle("stacked", frame.scrollWidth > width);
  };
  new ResizeObserver(() => requestAnimationFrame(fit)).observe(frame);
  return frame;
}

/** Returns a function that fills the element with what `make` resolves to, or its error. The latest call wins. */
export function loader(element) {
  let latest = 0;
  return async (make) => {
    const turn = ++latest;
    element.setAttribute("aria-busy", "true");
    const content = await make(() => turn === latest).catch(problem);
    if (turn !== latest) return;
    element.removeAttribute("aria-busy");
    if (content !== undefined) fill(element, content);
  };
}

export function later(make) {
  const element = h("div.stack");
  loader(element)(make);
  return element;
}

export const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** An element that keeps up with the server while it is on the page. `draw` gets the state, and a way to refresh it. */
export async function live(read, draw) {
  const [content, stale] = [h("div.stack"), h("p.notice.warn", { role: "status", hidden: true })];
  let shown = null;
  let latest = 0;
  async function refresh() {
    const turn = ++latest;
    const state = await read();
    if (turn !== latest || shown === JSON.stringify(state)) return;
    shown = JSON.stringify(state);
    fill(content, draw(state, refresh));
  }
  async function keepUp() {
    await pause(REFRESH_MS);
    if (!content.isConnected) return;
    const error = document.hidden ? null : await refresh().catch((failure) => failure);
    fill(stale, error && ["This may be out of date. ", prose(error.message)]).hidden = !error;
    if (!error || mayPass(error)) keepUp();
  }
  await refresh();
  keepUp();
  return h("div.stack", stale, content);
}
