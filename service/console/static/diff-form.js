import { get, modelPath, send } from "./api.js";
import { deviceOption, firstOf } from "./devices.js";
import { fill, go, h, link } from "./dom.js";
import { badge, card, check, dropZone, empty, field, form, heading, select } from "./widgets.js";

export async function diffFormView(name, version) {
  const [{ models }, { devices }] = await Promise.all([get("v2/models"), get("v2/devices")]);
  const title = heading("Diff", "Run one model on several devices, and compare each with a baseline.");
  if (!models.length) {
    return [title, card(null, empty("There is no model to diff", h("a", { href: link("models") }, "Upload one")))];
  }
  const model = await get(modelPath(name ?? models[0].name, version));
  const parts = [deviceChoice(devices), inputChoice(model), baselineChoice(model, devices)];

  async function run(progress) {
    const body = new FormData();
    body.append("request", JSON.stringify(Object.assign({}, ...parts.map((part) => part.read(body)))));
    go("jobs", (await send("POST", `${modelPath(model.name, model.version)}/diffs`, body, progress)).id);
  }

  const [onDevices, inputs, baseline] = parts.map((part) => part.element);
  return [
    title,
    form(
      "Run diff",
      run,
      h("div.columns.even", modelChoice(models, model), onDevices),
      h("div.columns.even", inputs, baseline),
    ),
  ];
}

function modelChoice(models, model) {
  const names = select(models.map((each) => each.name), model.name, { onchange: () => go("diff", names.value) });
  const versions = select(model.versions, model.version, { onchange: () => go("diff", model.name, versions.value) });
  return card("Model", h("div.fields", field("Name", names), field("Version", versions)));
}

// Each choice is an element, and a function that gives its keys of the request and adds its files to the form.

function deviceChoice(devices) {
  const usual = [firstOf("CPU", devices), firstOf("GPU", devices)];
  const box = (device) =>
    check([device.id, device.emulated && badge("emulated")], { value: device.id, checked: usual.includes(device) });
  const boxes = h("div.row.choices", devices.map(box));
  const more = h("input", { placeholder: "GPU@f16, OV:CPU@bf16" });
  function read() {
    const checked = [...boxes.querySelectorAll(":checked")].map((input) => input.value);
    const chosen = [...checked, ...more.value.split(/[\s,]+/).filter(Boolean)];
    if (!chosen.length) throw new Error("Choose at least one device.");
    return { devices: chosen };
  }
  return { element: card("Devices", boxes, field("Others, with a precision", more)), read };
}

function inputChoice(model) {
  const files = tensorFiles("input", "Drop inputs here", model.inputs);
  const seed = h("input", { type: "number", min: 0, value: 0 });
  const shapes = model.inputs
    .filter((input) => input.shape.some((size) => size < 0))
    .map((input) => [input, h("input", { placeholder: input.declared_shape, pattern: "[^.?\\-]*" })]);
  function read(body) {
    files.addTo(body);
    const given = shapes.filter(([, box]) => box.value);
    const sizes = given.map(([input, box]) => [input.name, (box.value.match(/\d+/g) ?? []).map(Number)]);
    return { generate: { seed: Number(seed.value), shapes: Object.fromEntries(sizes) } };
  }
  const element = card(
    "Inputs",
    h("p.muted", "Those that you do not bring are generated."),
    files.element,
    h("div.fields", field("Seed", seed), shapes.map(([input, box]) => field(`Shape of ${input.name}`, box))),
  );
  return { element, read };
}

function baselineChoice(model, devices) {
  const files = tensorFiles("expected", "Drop expected outputs here", model.outputs);
  const baseline = select(devices.map(deviceOption), firstOf("REF", devices)?.id);
  const [rtol, atol] = [0, 0].map(() => h("input", { type: "number", min: 0, step: "any", placeholder: "automatic" }));
  function read(body) {
    files.addTo(body);
    const bound = (box) => (box.value ? Number(box.value) : null);
    return { baseline: baseline.value, tolerance: { rtol: bound(rtol), atol: bound(atol) } };
  }
  const element = card(
    "Baseline",
    h("p.muted", "A device, unless you bring outputs from elsewhere."),
    files.element,
    h("div.fields", field("Device", baseline), field("rtol", rtol), field("atol", atol)),
  );
  return { element, read };
}

/** A .npy names no tensor, so it comes with a choice of one. */
function tensorFiles(part, label, tensors) {
  const chosen = new Map();
  const items = h("ul.files");
  const options = tensors.map((tensor, position) => [position, tensor.name]);

  function add(file) {
    const named = tensors.findIndex((tensor) => `${tensor.name}.npy` === file.name);
    const target =
      file.name.toLowerCase().endsWith(".npy") &&
      select(options, named < 0 ? chosen.size : named, { "aria-label": `Tensor for ${file.name}` });
    const onclick = () => {
      chosen.delete(file);
      item.remove();
    };
    const item = h("li", h("span.name", file.name), target, h("button.quiet", { type: "button", onclick }, "Remove"));
    chosen.set(file, target);
    fill(items, [...items.children], item);
  }

  return {
    element: [dropZone(label, ".npy, .npz or JSON", ".npy,.npz,.json", (files) => files.forEach(add)), items],
    addTo: (body) => chosen.forEach((target, file) => body.append(target ? `${part}.${target.value}` : part, file)),
  };
}
