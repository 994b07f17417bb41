import { get, modelPath, send } from "./api.js";
import { action } from "./controls.js";
import { h, link } from "./dom.js";
import { uploadForm } from "./upload.js";
import { card, empty, heading, live, table } from "./widgets.js";
import { prose } from "./wording.js";

export async function modelsView() {
  return [
    heading("Models", "Upload a model, then diff it to see where devices disagree."),
    h("div.columns", await live(readStore, storeCards), card("Upload", uploadForm())),
  ];
}

/** The served models, and whether the server has read all those that it found at its start. */
export async function readModels() {
  const { ready } = await get("v2/health/live"); // first, or an empty list could pass for a complete one
  return { ready, models: (await get("v2/models")).models };
}

export const starting = () => empty("The server is starting", "Its models appear as it reads them.");

/** Gives whether the user agreed. Without a version, all of them go. */
export async function deleteModel(name, version) {
  if (!confirm(`Delete ${version ? `version ${version}` : "every version"} of ${name}?`)) return false;
  await send("DELETE", modelPath(name, version));
  return true;
}

async function readStore() {
  const [served, index] = await Promise.all([readModels(), send("POST", "v2/repository/index")]);
  return { ...served, unserved: index.filter((entry) => entry.state !== "READY") };
}

const storeCards = ({ ready, models, unserved }, refresh) => [
  card("Served", models.length > 0 && modelTable(models), ready ? !models.length && noModels(unserved) : starting()),
  unserved.length > 0 && card("Not served", unservedTable(unserved, refresh)),
];

const noModels = (unserved) =>
  unserved.length
    ? empty("No model is served", "The reasons are below.")
    : empty("No models yet", "Upload one, or start the server with ", h("code", "--examples"), ".");

function modelTable(models) {
  const row = ({ name, versions }) => [
    h("a.name", { href: link("models", name) }, name),
    versions.join(", "),
    h("td.number", h("a.button", { href: link("diff", name), "aria-label": `Diff ${name}` }, "Diff")),
  ];
  return table(["Model", "Versions", ""], models.map(row));
}

function unservedTable(entries, refresh) {
  function row({ name, version, reason }) {
    const remove = async () => (await deleteModel(name, version)) && refresh();
    // Any other entry is a file or a folder that the server skips, and does not presume to delete.
    const button =
      /^[1-9]\d*$/.test(version) &&
      action("Delete", remove, "", { "aria-label": `Delete version ${version} of ${name}` });
    return [h("span.name", name), version, h("td.prose", prose(reason)), h("td.number", button)];
  }
  return table(["Model", "Version", "Reason", ""], entries.map(row));
}
