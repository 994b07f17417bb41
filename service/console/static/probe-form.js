import { get, send } from "./api.js";
import { deviceOption, firstOf } from "./devices.js";
import { go, h } from "./dom.js";
import { card, field, form, heading, select } from "./widgets.js";

export async function probeFormView() {
  const { devices } = await get("v2/devices");
  const device = select(devices.map(deviceOption), firstOf("CPU", devices)?.id);
  const precision = select([["", "as declared"], ["@f16", "f16"], ["@bf16", "bf16"]], "");
  const [ops, types] = ["all; or Add, MatMul", "all; or f32, i64"].map((placeholder) => h("input", { placeholder }));
  const number = (value, min) => h("input", { type: "number", required: true, value, min });
  const [random, minutes] = [number(0, 0), number(5, 1)];
  const words = (box) => box.value.split(/[\s,]+/).filter(Boolean);

  async function run() {
    const job = await send("POST", "v2/probe", {
      device: device.value + precision.value,
      ops: words(ops),
      types: words(types),
      random_graphs: Number(random.value),
      budget: 60 * minutes.value,
    });
    go("jobs", job.id);
  }

  return [
    heading("Probe", "Run every op on a device, in every type, to find its faults before a model does."),
    form(
      "Run probe",
      run,
      card(
        null,
        h("div.fields", field("Device", device), field("Precision", precision)),
        h("div.fields", field("Ops", ops), field("Types", types)),
        h(
          "div.fields",
          field("Random graphs", random),
          field("Minutes at most", minutes, "The cases that have run by then are reported."),
        ),
      ),
    ),
  ];
}
