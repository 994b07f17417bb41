// A job's page: its progress while it runs, and then the view of its kind.

import { get, isSaved, jobPath, mayPass, send } from "./api.js";
import { action, copyButton } from "./controls.js";
import { diffResult } from "./diff-result.js";
import { fill, h, link } from "./dom.js";
import { plural, when } from "./format.js";
import { deleteJob, editButton } from "./job-actions.js";
import { mendResult } from "./mend-result.js";
import { probeResult } from "./probe-result.js";
import { triageResult } from "./triage-result.js";
import { card, heading, later, notices, pause, verdict } from "./widgets.js";
import { prose } from "./wording.js";

export const KINDS = {
  diff: { title: "Diff", result: diffResult },
  triage: { title: "Triage", result: triageResult },
  mend: { title: "Mend", result: mendResult },
  probe: { title: "Probe", result: probeResult },
};
const POLL_MS = 400;
const RETRY_MS = 2000;

export async function jobView(id) {
  const job = await get(jobPath(id));
  const body = h("div.stack");
  const { model_name: model, model_version: version, model_is_current: isCurrent } = job;
  const origin = [
    version &&
      (isCurrent ? h("a", { href: link("models", model, version) }, `Version ${version}`) : `Version ${version}`),
    job.origin && h("a", { href: link("jobs", job.origin) }, "from a diff"),
    model && job.device,
  ];
  const remove = async () => (await deleteJob(job)) && { href: link("jobs"), text: "The job is deleted" };
  const top = heading(
    `${KINDS[job.kind].title} of ${model ?? (job.device || "an unknown model")}`,
    [origin.filter(Boolean).map((part) => [part, " · "]), when(job.created)],
    !isSaved && [copyButton("Copy link", () => location.href), editButton(job), action("Delete", remove)],
  );
  follow(job, body, () => fill(top.lastChild));
  return [
    top,
    notices(isCurrent === false ? ["The model that this job ran has since been deleted or replaced."] : []),
    body,
  ];
}

const isOver = (job) => !["queued", "running"].includes(job.state);

async function follow(job, body, onGone) {
  const stage = h("p", { role: "status" });
  const path = jobPath(job.id);
  const cancel = action("Cancel", () => send("POST", `${path}/cancel`));
  fill(body, card(null, h("div.heading", stage, cancel), h("progress", { "aria-label": "Working" })));
  for (let [text, shown, wait] = [stageOf(job), null, POLL_MS]; !isOver(job);) {
    if (shown !== text) fill(stage, prose((shown = text)));
    await pause(wait);
    if (!body.isConnected) return;
    try {
      [text, wait] = [stageOf((job = await get(path))), POLL_MS];
    } catch (error) {
      if (error.status === 404) onGone();
      if (!mayPass(error))
        return fill(body, verdict("", "This job can no longer be followed", h("p", prose(error.message))));
      [text, wait] = [`${error.message} Trying again…`, RETRY_MS];
    }
  }
  fill(body, ending(job));
}

function stageOf({ kind, state, progress: { stage, trials } }) {
  if (state === "queued") return `Waiting for an earlier ${kind} to finish`;
  return stage + (["triage", "mend"].includes(kind) && trials ? ` · ${plural(trials, "trial")} on the device` : "");
}

function ending(job) {
  if (job.state === "done") return later(() => KINDS[job.kind].result(job));
  if (job.state === "cancelled")
    return verdict("cancelled", "Cancelled", h("p", "It was stopped before it had a result."));
  return verdict("failed", "The job failed", h("p", prose(job.error)));
}
