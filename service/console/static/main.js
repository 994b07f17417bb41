import { isSaved } from "./api.js";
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
  ["diff", diffFormView],
  ["probe", probeFormView],
  ["jobs", (id) => (id ? jobView(id) : jobsView())],
  ["devices", devicesView],
]);

const main = document.querySelector("main");
const load = loader(main);

const failure = (error) => [
  heading("This page cannot be shown", null, h("button", { onclick: route }, "Try again")),
  problem(error),
];

async function route() {
  const [section, ...parts] = isSaved ? ["jobs", "saved"] : (location.hash.slice(2) || "models").split("/");
  for (const item of document.querySelectorAll("nav a")) item.ariaCurrent = item.hash === link(section) ? "page" : null;
  const view = VIEWS.get(section) ?? (() => empty("There is no such page", h("a", { href: link() }, "See the models")));
  fill(main);
  const open = async () => view(...parts.map(decodeURIComponent));
  await load(() => open().catch(failure));
  document.title = [main.querySelector("h1")?.textContent, "twinfer"].filter(Boolean).join(" · ");
}

setUpTheme(document.getElementById("theme"));
if (isSaved) document.querySelector("nav").replaceChildren();
addEventListener("hashchange", () => route().then(() => main.focus({ preventScroll: true })));
route();
