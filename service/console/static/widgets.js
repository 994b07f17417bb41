import { fill, h } from "./dom.js";

const TONES = {
  good: ["match", "none", "pass", "done", "rounding"],
  bad: ["mismatch", "precision", "op", "interaction", "crash", "crashed", "wrong", "failed"],
  warn: ["error", "unsupported", "timeout", "fallback", "undefined", "emulated"],
  busy: ["running", "queued"],
};

export const toneOf = (word) => Object.keys(TONES).find((tone) => TONES[tone].includes(word)) ?? "";

export const badge = (word, text = word) => h(`span.badge.${toneOf(word)}`, text);

export const heading = (title, detail, ...actions) =>
  h("div.heading", h("div", h("h1", title), detail && h("p.muted", detail)), h("div.row", actions));

export const card = (title, ...content) => h("section.card", title && h("h2", title), content);

export const empty = (title, ...advice) => h("div.empty", h("strong", title), h("p.muted", advice));

export const problem = (error) => h("p.notice.bad", { role: "alert" }, error.message);

export const notices = (texts) => texts.map((text) => h("p.notice.warn", text));

export const verdict = (word, title, ...detail) =>
  h(`section.verdict.${toneOf(word)}`, { role: "status" }, h("div", h("h2", title), detail));

export const field = (label, control, hint) => h("label.field", label, control, hint && h("small", hint));

export const check = (label, attributes) => h("label.check", h("input", { type: "checkbox", ...attributes }), label);

export const facts = (entries) =>
  h("dl.facts", Object.entries(entries).map(([name, value]) => value != null && h("div", h("dt", name), h("dd", value))));

/** Options are values, or [value, label] pairs. */
export function select(options, chosen, attributes = {}) {
  const pairs = options.map((option) => (Array.isArray(option) ? option : [option, option]));
  return h("select", attributes, pairs.map(([value, label]) => h("option", { value, selected: value === chosen }, label)));
}

/** A cell is any content, or a td or th. */
export function table(headers, rows, classes = "") {
  const cell = (tag) => (content) => (content instanceof HTMLTableCellElement ? content : h(tag, content));
  return h(
    "div.scroll",
    { tabindex: 0 },
    h(
      `table.${classes}`,
      h("thead", h("tr", headers.map(cell("th")))),
      h("tbody", rows.map((row) => h("tr", row.map(cell("td"))))),
    ),
  );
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

/** A button that is disabled while it works, and shows its failure beside itself. */
export function action(label, work, classes = "") {
  const failure = h("span.failure", { role: "alert" });
  const onclick = async () => {
    if (button.ariaDisabled === "true") return;
    button.ariaDisabled = "true";
    fill(failure);
    await work(button).catch((error) => fill(failure, error.message));
    button.ariaDisabled = null;
  };
  const button = h(`button.${classes}`, { type: "button", onclick }, label);
  return h("span.action", button, failure);
}

/** A form whose `submit` is given a function to report the fraction sent. */
export function form(label, submit, ...content) {
  const button = h("button.primary", label);
  const status = h("div.status");
  const onsubmit = async (event) => {
    event.preventDefault();
    const bar = h("progress", { "aria-label": "Sent" });
    // Once all is sent the server checks it, which takes a time that nobody knows.
    const progress = (fraction) => (fraction < 1 ? (bar.value = fraction) : bar.removeAttribute("value"));
    button.disabled = true;
    fill(status, bar);
    fill(status, await submit(progress).then(() => null, problem));
    button.disabled = false;
  };
  return h("form.stack", { onsubmit }, content, h("div.row", button, status));
}

/** Files can be dropped on it, or chosen with the mouse or the keyboard. */
export function dropZone(label, hint, accept, onFiles) {
  const onchange = () => {
    onFiles([...input.files]);
    input.value = "";
  };
  const input = h("input", { type: "file", multiple: true, accept, onchange });
  const over = (isOver) => (event) => {
    event.preventDefault();
    zone.classList.toggle("over", isOver);
    if (event.type === "drop") onFiles([...event.dataTransfer.files]);
  };
  const events = { ondragover: over(true), ondragleave: over(false), ondrop: over(false) };
  const zone = h("label.drop", events, input, h("strong", label), h("span.muted", hint));
  return zone;
}

export function copyButton(label, textOf) {
  return action(label, async (button) => {
    await copy(await textOf());
    button.focus();
    fill(button, "Copied");
    setTimeout(() => fill(button, label), 1500);
  });
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // A page that came over plain HTTP from another machine has no clipboard API.
  const area = document.body.appendChild(h("textarea.unseen", text));
  area.select();
  const copied = document.execCommand("copy");
  area.remove();
  if (!copied) throw new Error("The browser refused to copy.");
}
