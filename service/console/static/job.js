// A job's page: its progress while it runs, and then the view of its kind.

import { get, isSaved, jobPath, send } from "./api.js";
import { diffResult } from "./diff-result.js";
import { fill, h, link } from "./dom.js";
import { plural, when } from "./format.js";
import { probeResult } from "./probe-result.js";
import { triageResult } from "./triage-result.js";
import { action, card, copyButton, heading, later, verdict } from "./widgets.js";

export const KINDS = {
  diff: { title: "Diff", result: diffResult },
  triage: { title: "Triage", result: triageResult },
  probe: { title: "Probe", result: probeResult },
};
const POLL_MS = 400;

export async function jobView(id) {
  const job = await get(jobPath(id));
  const body = h("div.stack");
  follow(job, body);
  const { model_name: model, model_version: version } = job;
  const origin = version && [h("a", { href: link("models", model, version) }, `Version ${version}`), " · "];
  return [
    heading(
      `${KINDS[job.kind].title} of ${model ?? job.device}`,
      [origin, model && `${job.device} · `, when(job.created)],
      !isSaved && copyButton("Copy link", () => location.href),
    ),
    body,
  ];
}

const isOver = (job) => !["queued", "running"].includes(job.state);

async function follow(job, body) {
  const stage = h("p", { role: "status" });
  const path = jobPath(job.id);
  const cancel = action("Cancel", () => send("POST", `${path}/cancel`));
  fill(body, card(null, h("div.heading", stage, cancel), h("progress", { "aria-label": "Working" })));
  for (let text = stageOf(job); !isOver(job); ) {
    if (stage.textContent !== text) fill(stage, text);
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    if (!body.isConnected) return;
    try {
      text = stageOf((job = await get(path)));
    } catch (error) {
      text = `${error.message} Trying again…`;
    }
  }
  fill(body, ending(job));
}

function stageOf({ kind, state, progress: { stage, trials } }) {
  if (state === "queued") return `Waiting for an earlier ${kind} to finish`;
  return stage + (kind === "triage" && trials ? ` · ${plural(trials, "trial")} on the device` : "");
}

function ending(job) {
  if (job.state === "done") return later(() => KINDS[job.kind].result(job));
  if (job.state === "cancelled") return verdict("cancelled", "Cancelled", h("p", "It was stopped before it had a result."));
  return verdict("failed", "The job failed", h("p", job.error));
}
