import { get, modelPath, send } from "./api.js";
import { go, h, link } from "./dom.js";
import { count, plural } from "./format.js";
import { action, card, heading, notices, select, table } from "./widgets.js";

export async function modelView(name, version) {
  const model = await get(modelPath(name, version));
  const ops = Object.entries(model.ops).sort((a, b) => b[1] - a[1]);
  const layers = ops.reduce((sum, [, n]) => sum + n, 0);
  const versions = select(model.versions.map((v) => [v, `Version ${v}`]), model.version, {
    "aria-label": "Version",
    onchange: () => go("models", name, versions.value),
  });
  return [
    heading(
      model.name,
      `${plural(layers, "layer")} of ${plural(ops.length, "type")}${model.stateful ? ", with state" : ""}`,
      versions,
      action("Delete", () => remove(name)),
      h("a.button.primary", { href: link("diff", name, model.version) }, "Diff this model"),
    ),
    notices(model.warnings),
    h("div.columns.even", card("Inputs", tensorTable(model.inputs)), card("Outputs", tensorTable(model.outputs))),
    card("Ops", h("ul.chips", ops.map(([op, n]) => h("li", op, h("span.muted", count(n)))))),
  ];
}

async function remove(name) {
  if (!confirm(`Delete every version of ${name}?`)) return;
  await send("DELETE", modelPath(name));
  go("models");
}

const tensorTable = (tensors) =>
  table(
    ["Name", "Type", "Shape"],
    tensors.map((tensor) => [h("span.name", tensor.name), h("code", tensor.datatype), h("code", tensor.declared_shape)]),
  );
