import { get, modelPath } from "./api.js";
import { action, select } from "./controls.js";
import { go, h, link } from "./dom.js";
import { count, plural } from "./format.js";
import { deleteModel } from "./models.js";
import { promptBox, takesPrompts } from "./prompt-box.js";
import { runOnce } from "./run-once.js";
import { uploadWarnings } from "./upload.js";
import { card, chips, heading, later, notices, table } from "./widgets.js";

export async function modelView(name, version) {
  const model = await get(modelPath(name, version));
  const ops = Object.entries(model.ops).sort((a, b) => b[1] - a[1]);
  const layers = ops.reduce((sum, [, n]) => sum + n, 0);
  const versions = select(
    model.versions.map((v) => [v, `Version ${v}`]),
    model.version,
    {
      "aria-label": "Version",
      onchange: () => go("models", name, versions.value),
    },
  );
  const remove = (label, which) =>
    action(
      label,
      async () => (await deleteModel(name, which)) && { href: link("models"), text: `Deleted from ${name}` },
    );
  const warnings = new Set([...model.warnings, ...(uploadWarnings.get(link("models", name, model.version)) ?? [])]);
  return [
    heading(
      model.name,
      `${plural(layers, "layer")} of ${plural(ops.length, "type")}${model.stateful ? ", with state" : ""}${model.converted_from ? ", converted from ONNX" : ""}`,
      versions,
      remove("Delete version", model.version),
      remove("Delete model"),
      h("a.button.primary", { href: link("diff", name, model.version) }, "Diff this model"),
    ),
    notices([...warnings]),
    h("div.columns.even", card("Inputs", tensorTable(model.inputs)), card("Outputs", tensorTable(model.outputs))),
    later(() => trial(model)),
    card("Ops", chips(ops.map(([op, n]) => [op, h("span.muted", count(n))]))),
  ];
}

async function trial(model) {
  const [{ devices }, isPrompted] = await Promise.all([get("v2/devices"), takesPrompts(model)]);
  // The text routes name no version, and so reach only the newest.
  return isPrompted && model.version === model.versions.at(-1) ? promptBox(model, devices) : runOnce(model, devices);
}

const tensorTable = (tensors) =>
  table(
    ["Name", "Type", "Shape"],
    tensors.map((tensor) => [
      h("span.name", tensor.name),
      h("code", tensor.datatype),
      h("code", tensor.declared_shape),
    ]),
  );
