import { get, modelPath, send } from "./api.js";
import { fill, go, h, link } from "./dom.js";
import { bytes } from "./format.js";
import { card, dropZone, empty, field, form, heading, table } from "./widgets.js";

const PARTS = ["xml", "bin", "zip"];

export async function modelsView() {
  const [{ models }, index] = await Promise.all([get("v2/models"), send("POST", "v2/repository/index")]);
  const broken = index.filter((entry) => entry.state !== "READY");
  return [
    heading("Models", "Upload an OpenVINO IR, then diff it to see where devices disagree."),
    h(
      "div.columns",
      h(
        "div.stack",
        card("Served", models.length ? modelTable(models) : noModels()),
        broken.length > 0 &&
          card("Not served", table(["Model", "Version", "Reason"], broken.map((b) => [b.name, b.version, b.reason]))),
      ),
      card("Upload", uploadForm()),
    ),
  ];
}

const noModels = () => empty("No models yet", "Upload one, or start the server with ", h("code", "--examples"), ".");

function modelTable(models) {
  const row = ({ name, versions }) => [
    h("a.name", { href: link("models", name) }, name),
    versions.join(", "),
    h("td.number", h("a.button", { href: link("diff", name), "aria-label": `Diff ${name}` }, "Diff")),
  ];
  return table(["Model", "Versions", ""], models.map(row));
}

function uploadForm() {
  const files = new Map();
  const name = h("input", { required: true, maxlength: 200 });
  const chosen = h("ul.files");

  function add(given) {
    const refused = [];
    for (const file of given) {
      const part = file.name.split(".").pop().toLowerCase();
      if (!PARTS.includes(part)) {
        refused.push(h("li.failure", `${file.name} is not an .xml, a .bin or a .zip`));
        continue;
      }
      if (part === "zip" || files.has("zip")) files.clear();
      files.set(part, file);
      if (part !== "bin") name.value ||= file.name.slice(0, -4);
    }
    const item = (file) => h("li", h("span.name", file.name), h("span.muted", bytes(file.size)));
    fill(chosen, [...files.values()].map(item), refused);
  }

  async function upload(progress) {
    if (!files.has("xml") && !files.has("zip")) throw new Error("Choose the model's .xml, or a .zip that holds it.");
    const body = new FormData();
    for (const [part, file] of files) body.append(part, file);
    const model = await send("POST", `${modelPath(name.value)}/versions`, body, progress);
    go("models", model.name, model.version);
  }

  return form(
    "Upload",
    upload,
    dropZone("Drop a model here", "its .xml and .bin, or a .zip of both", ".xml,.bin,.zip", add),
    chosen,
    field("Name", name, "A name that is in use gets a new version."),
  );
}
