// The diff form's devices, its baseline, and the plugin options of those that take any.

import { check, field, select, wordsIn } from "./controls.js";
import { deviceOption, firstOf } from "./devices.js";
import { fill, h } from "./dom.js";
import { options as spell } from "./format.js";
import { badge, card } from "./widgets.js";

const FRAMEWORK = "ORT:CPU";

const takesOptions = (id) => /(^|\/)OV:/i.test(id);

export function deviceChoice(devices, asked) {
  const ids = devices.map((device) => device.id);
  const usual = asked.devices ?? [firstOf("CPU", devices), firstOf("GPU", devices)].filter(Boolean).map(({ id }) => id);
  const box = ({ id, emulated }) =>
    check([id, emulated && badge("emulated")], { value: id, checked: usual.includes(id) });
  const boxes = h("div.row.choices", { onchange: showOptions }, devices.map(box));
  const more = h("input", { value: usual.filter((id) => !ids.includes(id)).join(", "), oninput: showOptions });
  const unlisted =
    asked.baseline && asked.baseline !== FRAMEWORK && !ids.includes(asked.baseline) ? [asked.baseline] : [];
  const reference = firstOf("REF", devices)?.id;
  const baseline = select(
    [...devices.map(deviceOption), ...unlisted],
    [undefined, FRAMEWORK].includes(asked.baseline) ? reference : asked.baseline,
    { onchange: showOptions },
  );
  const original = h("option", { value: "" }, `The ONNX original, on ${FRAMEWORK}`);
  let prefersOriginal = [undefined, FRAMEWORK].includes(asked.baseline);
  const [optionFields, optionBoxes] = [h("div.stack"), new Map()];

  const tested = () => [
    ...new Set([...[...boxes.querySelectorAll(":checked")].map((input) => input.value), ...wordsIn(more)]),
  ];
  const takers = () => [...new Set([...tested(), baseline.value])].filter(takesOptions);

  function showOptions() {
    for (const id of takers().filter((each) => !optionBoxes.has(each))) {
      optionBoxes.set(id, h("input.code", { spellcheck: "false", value: spell(asked.options?.[id] ?? {}) }));
    }
    const hint = "Plugin options, such as DYNAMIC_QUANTIZATION_GROUP_SIZE=32";
    fill(
      optionFields,
      takers().map((id) => field(`Options of ${id}`, optionBoxes.get(id), hint)),
    );
  }

  function read() {
    if (!tested().length) throw new Error("Choose at least one device.");
    const given = takers().filter((id) => optionBoxes.get(id).value.trim());
    const options = Object.fromEntries(given.map((id) => [id, readOptions(optionBoxes.get(id).value)]));
    return { devices: tested(), baseline: baseline.value || undefined, options };
  }

  /** A converted model's baseline is left to the server, which takes the original wherever it can run that. */
  function suit(model) {
    if (model.converted_from) baseline.prepend(original);
    else if (original.parentNode) {
      prefersOriginal = original.selected;
      if (original.selected) baseline.value = reference;
      original.remove();
    }
    if (model.converted_from && prefersOriginal && baseline.value === reference) original.selected = true;
  }

  showOptions();
  return {
    element: card("Devices", boxes, field("Others, with a precision", more, "Such as CPU@f16, CPU@bf16"), optionFields),
    baseline: field("Device", baseline),
    read,
    suit,
  };
}

function readOptions(text) {
  const pairs = wordsIn({ value: text.replace(/\s*=\s*/g, "=") }).map((word) => word.split("="));
  const bad = pairs.find((pair) => pair.length !== 2 || pair.includes(""));
  if (bad) throw new Error(`Write the option ${bad.join("=")} as KEY=VALUE.`);
  return Object.fromEntries(pairs);
}
