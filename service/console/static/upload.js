// The upload form. Each model among the chosen files is uploaded under its own name.

import { modelPath, sendFiles } from "./api.js";
import { announce, dropZone, field, form, removeButton } from "./controls.js";
import { fill, h, link } from "./dom.js";
import { bytes, plural } from "./format.js";
import { canHold, giveWeights, kindOf, stage, stemOf } from "./staging.js";
import { notices } from "./widgets.js";

/** What the server said of each upload, by the address of its model. Some of it is said only once. */
export const uploadWarnings = new Map();

let element = null;

/** There is one form, so that its files, its progress and its errors are there again after a visit to another view. */
export const uploadForm = () => (element ??= buildForm());

function buildForm() {
  const [chosen, said] = [h("div.stack"), h("div.stack", { role: "status" })];
  let models = [];

  function show({ models: staged, remarks = [] }) {
    models = staged;
    fill(chosen, models.map(group));
    fill(said, notices(remarks));
  }

  const drop = (model) => show({ models: models.filter((other) => other !== model) });

  function group(model) {
    const { main, weights } = model;
    function item(file) {
      function remove() {
        model.weights = weights.filter((other) => other !== file);
        return main && file !== main ? show({ models }) : drop(model);
      }
      return h(
        "li",
        h("span.name", file.name),
        h("span.muted.whole", bytes(file.size)),
        removeButton(file.name, remove),
      );
    }
    function adoption(owner) {
      function onclick() {
        giveWeights(owner, weights[0]);
        drop(model);
      }
      return h("button", { type: "button", onclick }, `Use as the weights of ${owner.main.name}`);
    }
    const mayAdopt = (owner) => canHold(owner, weights[0]) && (kindOf(owner.main) === "onnx" || !owner.weights.length);
    model.name ??= main && h("input", { maxlength: 200, value: stemOf(main) });
    return h(
      "div.stack.group",
      { role: "group", "aria-label": (main ?? weights[0]).name },
      h("ul.files", [main, ...weights].filter(Boolean).map(item)),
      main &&
        kindOf(main) === "xml" &&
        !weights.length &&
        h("p.muted", `No ${stemOf(main)}.bin is chosen, so it goes without weights.`),
      main
        ? field("Name", model.name, "A name that is in use gets a new version.")
        : [h("p.notice.warn", faultOf(model)), h("div.row", models.filter(mayAdopt).map(adoption))],
    );
  }

  async function upload(progress) {
    const faults = models.length ? models.map(faultOf).filter(Boolean) : ["Choose the model's files first."];
    if (faults.length) throw new Error(faults.join("\n"));
    const isAlone = models.length === 1;
    for (const model of models) {
      try {
        const next = await sendModel(model, progress);
        drop(model);
        if (isAlone) return next;
        announce("good", h("a", { href: next.href }, next.text));
      } catch (error) {
        faults.push(`${model.main.name}: ${error.message}`);
        if ([401, 403].includes(error.status)) break;
      }
    }
    if (faults.length) throw new Error(faults.join("\n"));
  }

  const hint = "an .xml and its .bin, an .onnx and its data, or a .zip";
  return form(
    "Upload",
    upload,
    dropZone("Drop a model here", hint, null, (files) => show(stage(models, files))),
    said,
    chosen,
  );
}

function faultOf({ main, weights, name }) {
  if (!main) return `${weights[0].name} has no model of the same name. Add that, or remove it.`;
  return !name.value.trim() && `${main.name} needs a name.`;
}

async function sendModel({ main, weights, name }, progress) {
  const body = new FormData();
  body.append(kindOf(main), main);
  for (const file of weights) body.append(kindOf(main) === "onnx" ? "data" : "bin", file);
  const stored = await sendFiles(`${modelPath(name.value.trim())}/versions`, body, progress, true);
  const href = link("models", stored.name, stored.version);
  uploadWarnings.set(href, stored.warnings);
  const doubts = stored.warnings.length ? `, with ${plural(stored.warnings.length, "warning")}` : "";
  return { href, text: `${stored.name} is uploaded as version ${stored.version}${doubts}` };
}
