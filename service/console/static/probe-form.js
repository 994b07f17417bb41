import { get, send } from "./api.js";
import { field, form, numberIn, wholeNumber, wordsIn } from "./controls.js";
import { deviceField } from "./devices.js";
import { h } from "./dom.js";
import { started } from "./job-actions.js";
import { card, heading } from "./widgets.js";

/** The form starts from the request of an earlier probe, if it is given one. */
export async function probeFormView(asked = {}) {
  const device = deviceField((await get("v2/devices")).devices, asked.device);
  const [ops, types] = [asked.ops, asked.types].map((names) =>
    h("input", { placeholder: "all", value: names?.join(", ") }),
  );
  const random = wholeNumber(asked.random_graphs ?? 0, 0, { required: true });
  const minutes = wholeNumber(Math.ceil((asked.budget ?? 300) / 60), 1, { required: true });
  const chosen = (box) => (wordsIn(box).some((word) => word.toLowerCase() === "all") ? [] : wordsIn(box));

  async function run() {
    const selection = { ops: chosen(ops), types: chosen(types), random_graphs: numberIn(random) };
    return started(
      await send("POST", "v2/probe", { ...asked, ...selection, device: device.read(), budget: 60 * minutes.value }),
    );
  }

  return [
    heading("Probe", "Run every op on a device, in every type, to find its faults before a model does."),
    form(
      "Run probe",
      run,
      card(
        null,
        h("div.fields", device.element),
        h("div.fields", field("Ops", ops, "Such as Add, MatMul"), field("Types", types, "Such as f32, i64")),
        h(
          "div.fields",
          field("Random graphs", random),
          field("Minutes at most", minutes, "The cases that have run by then are reported."),
        ),
      ),
    ),
  ];
}
