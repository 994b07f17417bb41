import { canGet, get, getBlob, isSaved, jobPath } from "./api.js";
import { downloadButton } from "./controls.js";
import { h } from "./dom.js";
import { count, duration, options, percent, plural } from "./format.js";
import { followUp } from "./job-actions.js";
import { card, chips, facts, notices, verdict } from "./widgets.js";
import { prose } from "./wording.js";

export async function mendResult(job) {
  const result = await get(`${jobPath(job.id)}/mend`);
  const { outcome, device, output, keep_in_f32: kept, workaround } = result;
  const archive = `${jobPath(job.id)}/mended.zip`;
  const titles = {
    mended: `Mended for ${device}`,
    not_needed: `Nothing to mend on ${device}`,
    marks_ignored: `${device} ignores the marks`,
    error: "No result",
  };
  return [
    verdict(
      output || outcome === "error" ? outcome : "failed",
      titles[outcome] ?? `Not mended for ${device}`,
      [
        h("p", prose(result.explanation)),
        h("p.muted", `${plural(result.trials, "trial")} in ${duration(result.seconds)}`),
      ],
      output && canGet(archive, {}) && downloadButton("Download mended model", "mended.zip", () => getBlob(archive)),
      !output && followUp(job, "triage", device, "primary"),
    ),
    notices(result.notes),
    result.error_before != null &&
      card(
        "The worst output",
        facts({
          [outcome === "mended" ? "error before" : "error"]: share(result.error_before),
          "error after": outcome === "mended" ? share(result.error_after) : null,
          "computed in": result.computed_in,
          "right with the options": workaround && h("code", options(workaround)),
          "written to": isSaved ? output : null,
        }),
      ),
    kept.length > 0 &&
      card(
        `Kept in f32: ${count(kept.length)} of ${plural(result.layer_count, "layer")}`,
        chips(kept.map((name) => h("span.name", name))),
      ),
  ];
}

const share = (error) => (typeof error === "number" ? percent(error) : error && "NaNs or infinities");
