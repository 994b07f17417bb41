import { get, isSaved, jobPath } from "./api.js";
import { devicesView } from "./devices.js";
import { diffFormView } from "./diff-form.js";
import { fill, h, link } from "./dom.js";
import { jobView } from "./job.js";
import { jobsView } from "./jobs.js";
import { modelView } from "./model.js";
import { modelsView } from "./models.js";
import { probeFormView } from "./probe-form.js";
import { setUpTheme } from "./theme.js";
import { empty, heading, loader, problem } from "./widgets.js";

const VIEWS = new Map([
  ["models", (name, version) => (name ? modelView(name, version) : modelsView())],
  ["diff", (name, version) => diffFormView(name, version)],
  ["probe", () => probeFormView()],
  ["again", async (id) => formOf(await get(jobPath(id)))],
  ["jobs", (id) => (id ? jobView(id) : jobsView())],
  ["devices", devicesView],
]);

const formOf = (job) =>
  job.kind === "probe" ? probeFormView(job.request) : diffFormView(job.model_name, job.model_version, job);

const main = document.querySelector("main");
const load = loader(main);

function failure(error, section) {
  const [all, label] = section === "models" ? ["models", "See the models"] : ["jobs", "See the jobs"];
  const title =
    error.status === 404
      ? heading("This is not here", null, h("a.button", { href: link(all) }, label))
      : heading("This page cannot be shown", null, h("button", { onclick: route }, "Try again"));
  return [title, problem(error)];
}

async function route() {
  const [section, ...parts] = isSaved ? ["jobs", "saved"] : (location.hash.slice(2) || "models").split("/");
  for (const item of document.querySelectorAll("nav a")) item.ariaCurrent = item.hash === link(section) ? "page" : null;
  const view = VIEWS.get(section) ?? (() => empty("There is no such page", h("a", { href: link() }, "See the models")));
  fill(main);
  const open = async () => view(...parts.map(decodeURIComponent));
  await load(() => open().catch((error) => failure(error, section)));
  document.title = [main.querySelector("h1")?.textContent, "twinfer"].filter(Boolean).join(" · ");
}

setUpTheme(document.getElementById("theme"));
if (isSaved) document.querySelector("nav").replaceChildren();
addEventListener("hashchange", () => route().then(() => main.focus({ preventScroll: true })));
route();
