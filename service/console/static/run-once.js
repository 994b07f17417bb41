// A model's page: one call, and a glance at its outputs.

import { modelPath, sendFiles } from "./api.js";
import { form } from "./controls.js";
import { deviceField } from "./devices.js";
import { fill, h } from "./dom.js";
import { count, element as spell, plural, shape } from "./format.js";
import { generatedInputs, inputChoice } from "./tensor-inputs.js";
import { card, chips, facts, notices, table } from "./widgets.js";

export function runOnce(model, devices) {
  const [device, inputs, result] = [deviceField(devices), inputChoice(model), h("div.stack")];
  async function run(progress) {
    fill(result);
    const body = new FormData();
    body.append("request", JSON.stringify({ device: device.read(), ...inputs.read(body) }));
    fill(result, outcome(await sendFiles(`${modelPath(model.name, model.version)}/preview`, body, progress)));
  }
  return [card("Run once", form("Run", run, inputs.element, h("div.fields", device.element))), result];
}

const outcome = ({ device, fallback_layers: fallbacks, generated, outputs }) =>
  card(
    `Outputs on ${device}`,
    generatedInputs(generated),
    notices(fallbacks ? [`The reference computed ${plural(fallbacks, "layer")} in place of ${device}.`] : []),
    outputs.map(output),
  );

function output({ name, datatype, shape: sizes, values, minimum, maximum, not_finite: odd, classes }) {
  const total = sizes.reduce((product, size) => product * size, 1);
  const ranked = (line) =>
    line
      .match(/^([^:]*):([^:]*):?(.*)$/s)
      .slice(1)
      .reverse();
  return h(
    "div.stack.group",
    { role: "group", "aria-label": name },
    facts({
      output: name,
      type: `${datatype} ${shape(sizes)}`,
      minimum: total > 1 ? minimum : null,
      maximum: total > 1 ? maximum : null,
      "NaN or infinite": odd ? count(odd) : null,
    }),
    classes && table(["Best classes", "Index", "Value"], classes.map(ranked)),
    chips(values.map((value) => h("code", spell(value, datatype)))),
    total > values.length && h("p.muted", `These are the first ${values.length} of ${count(total)} values.`),
  );
}
