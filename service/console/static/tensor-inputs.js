// The tensors of a form. A choice is an element, and `read`, which gives its keys of the request and adds its files.

import { dropZone, field, numberIn, removeButton, select, wholeNumber } from "./controls.js";
import { fill, h } from "./dom.js";
import { shape } from "./format.js";

export function generatedInputs(generated) {
  const inputs = Object.entries(generated).map(([name, sizes]) => `${name} ${shape(sizes)}`);
  return inputs.length > 0 && h("p.muted", `Generated ${inputs.length > 1 ? "inputs" : "input"}: ${inputs.join(", ")}`);
}

/** It starts from what `settings` and `keep` gave for an earlier form. */
export function inputChoice(model, generate = {}, kept = {}) {
  const files = tensorFiles("input", "Drop inputs here", model.inputs, kept.files);
  const sample = `{${JSON.stringify(model.inputs[0]?.name ?? "x")}: …}`;
  const typed = h("textarea.code", { rows: 1, spellcheck: "false" }, kept.typed);
  const seed = wholeNumber(generate.seed ?? 0, 0, { required: true });
  const shapes = model.inputs
    .filter((input) => input.shape.some((size) => size < 0))
    .map((input) => [
      input,
      h("input", { placeholder: "automatic", value: generate.shapes?.[input.name]?.join(", ") }),
    ]);

  function read(body) {
    files.addTo(body);
    // It goes as it was typed, since a JavaScript number would round a 64-bit integer.
    if (typed.value.trim()) body.append("input", new File([typed.value], "The typed values"));
    const given = shapes.filter(([, box]) => !/^\s*(automatic)?\s*$/i.test(box.value));
    return { generate: { seed: numberIn(seed), shapes: Object.fromEntries(given.map(readShape)) } };
  }

  const element = [
    h("p.muted", "Inputs that you do not bring are generated."),
    files.element,
    field("Or type values", typed, `Nested lists by name, in JSON: ${sample}`),
    h(
      "div.fields",
      field("Seed", seed),
      shapes.map(([input, box]) => field(`Shape of ${input.name}`, box, `The model takes ${input.declared_shape}`)),
    ),
  ];
  const settings = () => ({
    seed: numberIn(seed),
    shapes: Object.fromEntries(shapes.map(([{ name }, box]) => [name, [box.value]])),
  });
  return { element, read, settings, keep: () => ({ files: files.keep(), typed: typed.value }) };
}

function readShape([{ name }, { value }]) {
  if (!/^[\d\s,x×()[\]]*$/i.test(value)) throw new Error(`Give the shape of ${name} as a whole number for each axis.`);
  return [name, (value.match(/\d+/g) ?? []).map(Number)];
}

/** A .npy names no tensor, so it comes with a choice of one. `kept` is what `keep` gave for an earlier form. */
export function tensorFiles(part, label, tensors, kept = []) {
  const chosen = new Map();
  const items = h("ul.files");
  const options = [["", "Choose…"], ...tensors.map((tensor, position) => [String(position), tensor.name])];
  const namesakeOf = (file) =>
    tensors.findIndex(({ name, aliases }) =>
      [name, ...aliases].some((each) => `${each}.npy`.toLowerCase() === file.name.toLowerCase()),
    );

  function put(file, position) {
    const isBare = file.name.toLowerCase().endsWith(".npy");
    chosen.set(file, isBare && select(options, String(position), { "aria-label": `Tensor for ${file.name}` }));
  }

  /** Files that are named after a tensor have first claim on it. The others take what is left, in order. */
  function add(files) {
    for (const file of files.toSorted((a, b) => (namesakeOf(a) < 0) - (namesakeOf(b) < 0))) {
      const taken = [...chosen.values()].map((target) => target.value);
      put(file, [namesakeOf(file), ...tensors.keys()].find((n) => n >= 0 && !taken.includes(String(n))) ?? "");
    }
    redraw();
  }

  function redraw() {
    const item = ([file, target]) =>
      h(
        "li",
        h("span.name", file.name),
        target,
        removeButton(file.name, () => chosen.delete(file) && redraw()),
      );
    fill(items, [...chosen].map(item));
  }

  function addTo(body) {
    const owners = new Map();
    for (const [file, target] of chosen) {
      if (target && !target.value) throw new Error(`Choose the tensor that ${file.name} is for, or remove it.`);
      if (owners.has(target.value)) {
        throw new Error(
          `${owners.get(target.value).name} and ${file.name} are both for ${tensors[target.value].name}.`,
        );
      }
      if (target) owners.set(target.value, file);
      body.append(target ? `${part}.${target.value}` : part, file);
    }
  }

  for (const [file, name] of kept)
    put(
      file,
      tensors.findIndex((tensor) => tensor.name === name),
    );
  redraw();
  return {
    element: [dropZone(label, ".npy, .npz or JSON", ".npy,.npz,.json", add), items],
    addTo,
    keep: () => [...chosen].map(([file, target]) => [file, tensors[target.value]?.name]),
  };
}
