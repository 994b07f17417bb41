import { get } from "./api.js";
import { field, select } from "./controls.js";
import { h } from "./dom.js";
import { bytes } from "./format.js";
import { badge, card, facts, heading, table } from "./widgets.js";
import { prose } from "./wording.js";

/** The first that is, or on some node of a cluster is, of this family. */
export const firstOf = (family, devices) => devices.find(({ id }) => id.split("/").pop().startsWith(family));

/** For a list of choices. */
export const deviceOption = (device) => [device.id, device.id + (device.emulated ? " (emulated)" : "")];

/** One device and its precision. `read` gives its id. */
export function deviceField(devices, chosen = firstOf("CPU", devices)?.id ?? "") {
  const [id, suffix] = chosen.split("@");
  const unlisted = id && !devices.some((each) => each.id === id) ? [id] : [];
  const device = select([...devices.map(deviceOption), ...unlisted], id);
  const suffixes = [...new Set(["f16", "bf16", suffix ?? "f16"])].map((each) => [`@${each}`, each]);
  const precision = select([["", "as declared"], ...suffixes], `@${suffix}`);
  return {
    element: [field("Device", device), field("Precision", precision)],
    read: () => device.value + precision.value,
  };
}

export async function devicesView() {
  const { devices, unavailable } = await get("v2/devices");
  const missing = Object.entries(unavailable);
  return [
    heading("Devices", "What this server can run a model on."),
    devices.map(deviceCard),
    missing.length > 0 &&
      card(
        "Not available",
        table(
          ["Family", "Why"],
          missing.map(([family, why]) => [family, h("td.prose", prose(why))]),
        ),
      ),
  ];
}

function detail([key, value]) {
  const label = key.replace(/_bytes$/, "").replaceAll("_", " ");
  if (typeof value === "boolean") return [label, value ? "yes" : "no"];
  return [label, key.endsWith("_bytes") ? bytes(value) : prose(String(value))];
}

function deviceCard({ id, name, driver, emulated, details }) {
  const more = Object.entries(details).map(detail);
  return card(
    [id, h("span.muted", ` · ${name}`), emulated && badge("emulated")],
    emulated && h("p.notice.warn", "This is not a real GPU: its OpenCL kernels run on a CPU."),
    facts({ driver, ...Object.fromEntries(more) }),
  );
}
