import { getBlob, getText, jobPath } from "./api.js";
import { h } from "./dom.js";
import { action, copyButton, later } from "./widgets.js";

/** A fault's bundle to download, and its report to read and copy. */
export function reproducer(job, { reproducer: folder }) {
  if (!folder) return h("p.muted", "This fault has no reproducer.");
  const path = jobPath(job.id);
  const download = async () => save(await getBlob(`${path}/repro.zip`, { folder }), "repro.zip");
  return later(async () => {
    const report = await getText(`${path}/report.md`, { folder });
    return [
      h("div.row", action("Download reproducer", download, "primary"), copyButton("Copy report", () => report)),
      h("pre.report", { tabindex: 0, role: "region", "aria-label": "report.md" }, report),
    ];
  });
}

// A plain link could not carry the API key.
function save(blob, name) {
  const href = URL.createObjectURL(blob);
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
