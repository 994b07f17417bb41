import { get } from "./api.js";
import { h } from "./dom.js";
import { badge, card, facts, heading, table } from "./widgets.js";

/** The first that is, or on some node of a cluster is, of this family. */
export const firstOf = (family, devices) => devices.find(({ id }) => id.split("/").pop().startsWith(family));

/** For a list of choices. */
export const deviceOption = (device) => [device.id, device.id + (device.emulated ? " (emulated)" : "")];

export async function devicesView() {
  const { devices, unavailable } = await get("v2/devices");
  const missing = Object.entries(unavailable);
  return [
    heading("Devices", "What this server can run a model on."),
    devices.map(deviceCard),
    missing.length > 0 && card("Not available", table(["Family", "Why"], missing)),
  ];
}

function deviceCard({ id, name, driver, emulated, details }) {
  const more = Object.entries(details).map(([key, value]) => [key.replaceAll("_", " "), String(value)]);
  return card(
    [id, h("span.muted", ` · ${name}`), emulated && badge("emulated")],
    emulated && h("p.notice.warn", "This is not a real GPU: its OpenCL kernels run on a CPU."),
    facts({ driver, ...Object.fromEntries(more) }),
  );
}
