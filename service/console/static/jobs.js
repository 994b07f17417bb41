import { get } from "./api.js";
import { action } from "./controls.js";
import { h, link } from "./dom.js";
import { when } from "./format.js";
import { deleteJob } from "./job-actions.js";
import { KINDS } from "./job.js";
import { doubtOf } from "./triage-result.js";
import { badge, card, empty, heading, live, table } from "./widgets.js";

const WORDS = {
  none: "no fault",
  precision: "needs f32",
  op: "faulty layer",
  interaction: "faulty layers",
  conversion: "faulty conversion",
  error: "no result",
};
const MEND_WORDS = { match: "model written", mismatch: "not mended" };

export async function jobsView() {
  const read = async () => (await get("v2/jobs")).jobs.map(summarise);
  return [heading("Jobs", "Diffs, triages, mends and probes, newest first."), await live(read, jobTable)];
}

/** Only what the table shows, so that it is not drawn again for each step of a job's progress. */
function summarise({ id, kind, result, verdict, state, model_name: model, device, created }) {
  const word = result?.finding ?? verdict ?? state;
  const doubt = result && doubtOf(result);
  const outcome = doubt ? ["doubtful", doubt] : [word, (kind === "mend" && MEND_WORDS[word]) || WORDS[word]];
  return { id, kind, outcome, model, device, created };
}

function jobTable(jobs, refresh) {
  const row = (job) => [
    h("a", { href: link("jobs", job.id) }, KINDS[job.kind].title),
    badge(...job.outcome),
    job.model && h("span.name", job.model),
    job.device,
    h("td.muted.whole", when(job.created)),
    h(
      "td.number",
      action("Delete", async () => (await deleteJob(job)) && refresh(), "quiet"),
    ),
  ];
  return card(
    null,
    jobs.length
      ? table(["Job", "Result", "Model", "Device", "Started", ""], jobs.map(row))
      : empty("No jobs yet", h("a", { href: link("diff") }, "Run a diff")),
  );
}
