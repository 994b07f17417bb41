import { canGet, getBlob, getText, jobPath } from "./api.js";
import { copyButton, downloadButton } from "./controls.js";
import { h } from "./dom.js";
import { later } from "./widgets.js";

/** A fault's bundle to download, and its report to read and copy. */
export function reproducer(job, { reproducer: folder }) {
  if (!folder) return h("p.muted", "This fault has no reproducer.");
  const [path, query] = [jobPath(job.id), { folder }];
  const download = canGet(`${path}/repro.zip`, query)
    ? downloadButton("Download reproducer", "repro.zip", () => getBlob(`${path}/repro.zip`, query))
    : h("span.muted", "The reproducer is too large to be inside this file.");
  return later(async () => {
    const report = await getText(`${path}/report.md`, query);
    return [
      h(
        "div.row",
        download,
        copyButton("Copy report", () => report),
      ),
      h(
        "details",
        h("summary", "The report, in Markdown for a bug tracker"),
        h("pre.report", { tabindex: 0, role: "region", "aria-label": "report.md" }, report),
      ),
    ];
  });
}
