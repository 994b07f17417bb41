// A language model's page: a prompt, and its answer as it is written.

import { get, stream } from "./api.js";
import { field, numberIn, wholeNumber } from "./controls.js";
import { deviceField } from "./devices.js";
import { fill, go, h } from "./dom.js";
import { drafts } from "./drafts.js";
import { plural } from "./format.js";
import { card, notices, problem } from "./widgets.js";

const ENDINGS = { stop: "The model ended its answer.", length: "It was cut off at the limit." };

export async function takesPrompts({ name, stateful }) {
  return stateful && (await get("v1/models")).data.some(({ id, task }) => id === name && task === "generation");
}

export function promptBox(model, devices) {
  const onkeydown = (event) => event.key === "Enter" && (event.ctrlKey || event.metaKey) && element.requestSubmit();
  const prompt = h("textarea", { rows: 3, required: true, onkeydown });
  const device = deviceField(devices);
  const most = wholeNumber(128, 1, { required: true });
  const temperature = h("input", { type: "number", value: 0, min: 0, max: 2, step: "any", required: true });
  const result = h("div.stack");
  const start = h("button.primary", "Generate");
  const stop = h("button", { type: "button", hidden: true }, "Stop");

  async function onsubmit(event) {
    event.preventDefault();
    if (start.disabled) return;
    const halt = new AbortController();
    const abort = () => halt.abort();
    const settings = {
      model: model.name,
      device: device.read(),
      max_tokens: numberIn(most),
      temperature: numberIn(temperature),
    };
    stop.onclick = abort;
    addEventListener("hashchange", abort);
    [start.disabled, stop.hidden] = [true, false];
    await write(result, complete(prompt.value, settings, halt.signal), halt.signal);
    [start.disabled, stop.hidden] = [false, true];
    removeEventListener("hashchange", abort);
  }

  function compare() {
    drafts.next = { prompt: prompt.value };
    go("diff", model.name, model.version);
  }

  const element = h(
    "form.stack",
    { onsubmit },
    field("Prompt", prompt),
    h("div.fields", device.element, field("Max tokens", most), field("Temperature", temperature)),
    h("div.row", start, stop, h("button", { type: "button", onclick: compare }, "Compare devices on this prompt")),
  );
  return card("Try a prompt", element, result);
}

/** The prompt is a user's message if the model has a chat template, as it is in a diff. */
async function* complete(prompt, settings, signal) {
  const body = { ...settings, stream: true, stream_options: { include_usage: true } };
  try {
    yield* stream("v1/chat/completions", { ...body, messages: [{ role: "user", content: prompt }] }, signal);
  } catch (error) {
    if (!error.message.includes("has no chat template")) throw error;
    yield* stream("v1/completions", { ...body, prompt }, signal);
  }
}

async function write(result, chunks, signal) {
  const answer = h("p.text", { role: "log", "aria-label": "Answer", "aria-busy": "true" });
  fill(result, answer);
  let [last, ending] = [null, null];
  try {
    for await (last of chunks) {
      const [choice] = last.choices;
      const text = choice?.delta?.content ?? choice?.text;
      if (text) answer.append(text);
      ending ??= ENDINGS[choice?.finish_reason];
    }
    const { device, fallback_layers: fallbacks, warnings = [] } = last.twinfer;
    const helped = fallbacks ? ` The reference computed ${plural(fallbacks, "layer")} in its place.` : "";
    const summary = `${plural(last.usage.completion_tokens, "token")} on ${device}. ${ending ?? ""}${helped}`;
    result.append(h("p.muted", summary), ...notices(warnings));
  } catch (error) {
    result.append(signal.aborted ? h("p.muted", "Stopped.") : problem(error));
  }
  answer.removeAttribute("aria-busy");
  answer.hidden = !answer.textContent;
}
