import { get } from "./api.js";
import { h, link } from "./dom.js";
import { when } from "./format.js";
import { KINDS } from "./job.js";
import { badge, card, empty, heading, table } from "./widgets.js";

const WORDS = { none: "no fault", precision: "needs f32", op: "faulty layer", interaction: "faulty layers", error: "no result" };

function outcome(job) {
  const word = job.result?.finding ?? job.verdict ?? job.state;
  return badge(word, WORDS[word]);
}

export async function jobsView() {
  const { jobs } = await get("v2/jobs");
  const row = (job) => [
    h("a", { href: link("jobs", job.id) }, KINDS[job.kind].title),
    outcome(job),
    h("span.name", job.model_name),
    job.device,
    h("td.muted.whole", when(job.created)),
  ];
  return [
    heading("Jobs", "Diffs, triages and probes, newest first."),
    card(
      null,
      jobs.length
        ? table(["Job", "Result", "Model", "Device", "Started"], jobs.map(row))
        : empty("No jobs yet", h("a", { href: link("diff") }, "Run a diff")),
    ),
  ];
}
