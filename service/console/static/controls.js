// Fields, and the buttons and forms that set work going. Work may outlast the view that began it.

import { fill, h } from "./dom.js";
import { problem } from "./widgets.js";
import { prose } from "./wording.js";

export const field = (label, control, hint) => h("label.field", label, control, hint && h("small", hint));

export const check = (label, attributes) => h("label.check", h("input", { type: "checkbox", ...attributes }), label);

export const wholeNumber = (value, min, more = {}) =>
  h("input", { type: "number", value, min, max: Number.MAX_SAFE_INTEGER, ...more });

/** A number field's value, or null if it is blank. */
export const numberIn = (box) => (box.value === "" ? null : Number(box.value));

export const wordsIn = (box) => box.value.split(/[\s,;]+/).filter(Boolean);

/** Options are values, or [value, label] pairs. */
export function select(options, chosen, attributes = {}) {
  const pairs = options.map((option) => (Array.isArray(option) ? option : [option, option]));
  return h(
    "select",
    attributes,
    pairs.map(([value, label]) => h("option", { value, selected: value === chosen }, label)),
  );
}

/** A message that stays, whatever view is open, until it is dismissed or followed. */
export function announce(tone, ...content) {
  const onclick = (event) => event.target.closest("a, button") && item.remove();
  const role = tone === "bad" ? "alert" : "status";
  const item = h(`div.toast.${tone}`, { role, onclick }, h("p", content), h("button.quiet", "Dismiss"));
  document.getElementById("toasts").append(item);
}

/** `work` may resolve to {href, text}, a view to open. Whoever has left the element meanwhile is told, and not moved. */
async function attempt(element, label, work, showError) {
  try {
    const next = await work();
    if (!next?.href) return;
    if (element.isConnected) location.hash = next.href;
    else announce("good", h("a", { href: next.href }, next.text));
  } catch (error) {
    showError(error);
    if (!element.isConnected) announce("bad", h("strong", `${label} failed. `), prose(error.message));
  }
}

/** A button that is disabled while it works, and shows its failure beside itself. */
export function action(label, work, classes = "", attributes = {}) {
  const failure = h("span.failure", { role: "alert" });
  const onclick = async () => {
    if (button.ariaDisabled === "true") return;
    button.ariaDisabled = "true";
    fill(failure);
    await attempt(
      button,
      label,
      () => work(button),
      (error) => fill(failure, prose(error.message)),
    );
    button.ariaDisabled = null;
  };
  const button = h(`button.${classes}`, { type: "button", onclick, ...attributes }, label);
  return h("span.action", button, failure);
}

/** A form whose `submit` is given a function to report the fraction sent. */
export function form(label, submit, ...content) {
  const status = h("div.status");
  const fields = h("fieldset.stack", content, h("div.row", h("button.primary", label), status));
  async function onsubmit(event) {
    event.preventDefault();
    const bar = h("progress", { "aria-label": "Sent" });
    // Once all is sent the server checks it, which takes a time that nobody knows.
    const progress = (fraction) => (fraction < 1 ? (bar.value = fraction) : bar.removeAttribute("value"));
    const [focused, stay] = [document.activeElement, (leaving) => leaving.preventDefault()];
    fields.disabled = true;
    addEventListener("beforeunload", stay);
    fill(status, bar);
    await attempt(
      element,
      label,
      () => submit(progress),
      (error) => fill(status, problem(error)),
    );
    bar.remove();
    removeEventListener("beforeunload", stay);
    fields.disabled = false;
    if (document.activeElement === document.body) focused.focus({ preventScroll: true });
  }
  const element = h("form", { onsubmit, onchange: () => fill(status) }, fields);
  return element;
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
    if (event.type === "drop" && !input.matches(":disabled")) onFiles([...event.dataTransfer.files]);
  };
  const events = { ondragover: over(true), ondragleave: over(false), ondrop: over(false) };
  const zone = h("label.drop", events, input, h("strong", label), h("span.muted", hint));
  return zone;
}

export const removeButton = (what, onclick) =>
  h("button.quiet", { type: "button", "aria-label": `Remove ${what}`, onclick }, "Remove");

/** Not a plain link, which could not carry the API key. */
export function downloadButton(label, name, blobOf) {
  async function save() {
    const href = URL.createObjectURL(await blobOf());
    h("a", { href, download: name }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  }
  return action(label, save, "primary");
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
