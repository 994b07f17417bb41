// What can be done with a job, wherever it is shown. A file written by --html has no server to do any of it.

import { isSaved, jobPath, send } from "./api.js";
import { action } from "./controls.js";
import { h, link } from "./dom.js";

/** The view of a job that has just been accepted. */
export const started = (job) => ({ href: link("jobs", job.id), text: `The ${job.kind} on ${job.device} has started` });

/** A button for a triage or a mend that goes on from a diff, or from the diff behind this job. */
export function followUp(job, kind, device, classes = "") {
  const diff = job.kind === "diff" ? job.id : job.origin;
  if (isSaved || !diff || job.model_is_current === false) return null;
  const label = `${kind === "mend" ? "Mend for" : "Triage"} ${device}`;
  return action(label, async () => started(await send("POST", `${jobPath(diff)}/${kind}`, { device })), classes);
}

export const editButton = (job, classes = "") =>
  !isSaved &&
  (job.request || job.model_name) &&
  h(`a.button.${classes}`, { href: link("again", job.id) }, "Edit and run again");

/** Gives whether the user agreed. */
export async function deleteJob({ id, kind }) {
  if (!confirm(`Delete this ${kind} and its results?`)) return false;
  await send("DELETE", jobPath(id));
  return true;
}
