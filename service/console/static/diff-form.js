// Each choice is an element, and `read`, which gives its keys of the request and adds its files to the form.

import { get, modelPath, sendFiles } from "./api.js";
import { check, field, form, numberIn, select, wholeNumber } from "./controls.js";
import { deviceChoice } from "./diff-devices.js";
import { fill, h, link } from "./dom.js";
import { drafts } from "./drafts.js";
import { list } from "./format.js";
import { started } from "./job-actions.js";
import { readModels, starting } from "./models.js";
import { takesPrompts } from "./prompt-box.js";
import { inputChoice, tensorFiles } from "./tensor-inputs.js";
import { card, empty, heading, loader, notices, pause } from "./widgets.js";

const STARTING_MS = 500;

/** With a job, the form is filled in as that was asked. */
export async function diffFormView(name, version, job = null) {
  const asked = job ? (job.request ?? { devices: job.device.split(", ") }) : { ...drafts.usual, ...drafts.next };
  const kept = drafts.files.get(job?.origin ?? job?.id);
  drafts.next = {};
  const body = h("div.stack");
  const lost =
    !kept &&
    job?.brought.length > 0 &&
    `That job was given ${list(job.brought)}. Bring that again, or inputs are generated.`;

  async function open() {
    let [{ ready, models }, { devices }] = await Promise.all([readModels(), get("v2/devices")]);
    while (!ready && !models.some((model) => model.name === name)) {
      fill(body, card(null, starting()));
      await pause(STARTING_MS);
      if (!body.isConnected) return;
      ({ ready, models } = await readModels());
    }
    if (!models.length)
      return card(null, empty("There is no model to diff", h("a", { href: link("models") }, "Upload one")));
    const known = models.find((model) => model.name === name);
    const model = await readModel((known ?? models[0]).name, known?.versions.includes(version) ? version : null);
    const isOther = name && (!known || (version && version !== model.version) || (job && !job.model_is_current));
    const doubts = [
      lost,
      isOther &&
        `${version ? `Version ${version} of ` : ""}${name} may no longer be served as it was. Check the model below.`,
    ];
    return [notices(doubts.filter(Boolean)), diffForm(models, model, devices, asked, kept)];
  }

  loader(body)(open);
  return [heading("Diff", "Run one model on several devices, and compare each with a baseline."), body];
}

async function readModel(name, version) {
  const model = await get(modelPath(name, version));
  return { ...model, takesPrompts: await takesPrompts(model) };
}

function diffForm(models, model, devices, asked, kept) {
  const [picker, own] = [h("div.fields"), h("div.stack")];
  const onDevices = deviceChoice(devices, asked);
  const [rtol, atol] = ["rtol", "atol"].map((key) =>
    h("input", { type: "number", min: 0, step: "any", placeholder: "automatic", value: asked.tolerance?.[key] }),
  );
  const limits = h("div.fields", field("rtol", rtol), field("atol", atol));
  const [load, runs] = [loader(own), runChoice(asked)];
  let tensors = null;

  function show(chosen, settings, files) {
    model = chosen;
    tensors = tensorChoice(model, settings, files);
    const names = select(
      models.map((each) => each.name),
      model.name,
      { onchange: () => change(names.value, null, 0) },
    );
    const versions = select(model.versions, model.version, { onchange: () => change(model.name, versions.value, 1) });
    fill(picker, field("Name", names), field("Version", versions));
    onDevices.suit(model);
    runs.allowSteps(model.stateful);
    return h(
      "div.columns.even",
      card("Inputs", tensors.inputs),
      card("Baseline", onDevices.baseline, tensors.expected, limits),
    );
  }

  /** Files and shapes suit one model, so they stay only from version to version. The rest always stays. */
  function change(name, version, focused) {
    const [settings, files] = name === model.name ? tensors.keep() : [{ prompt: tensors.keep()[0].prompt }];
    load(async (isLatest) => {
      const chosen = await readModel(name, version);
      if (!isLatest() || !own.isConnected) return;
      history.replaceState(null, "", link("diff", name, chosen.version));
      const content = show(chosen, settings, files);
      picker.querySelectorAll("select")[focused].focus();
      return content;
    });
  }

  async function run(progress) {
    if (own.ariaBusy || !own.querySelector(".card")) throw new Error("The model that is chosen has not been read.");
    const [body, usual] = [new FormData(), onDevices.read()];
    const tolerance = { rtol: numberIn(rtol), atol: numberIn(atol) };
    const given = tensors.read(body);
    body.append("request", JSON.stringify({ ...usual, tolerance, ...runs.read(given.prompt), ...given }));
    drafts.usual = { ...usual, baseline: /^ref$/i.test(usual.baseline) ? undefined : usual.baseline };
    const job = await sendFiles(`${modelPath(model.name, model.version)}/diffs`, body, progress);
    drafts.files.set(job.id, tensors.keep()[1]);
    return started(job);
  }

  fill(own, show(model, asked, kept));
  return form(
    "Run diff",
    run,
    h("div.columns.even", h("div.stack", card("Model", picker), runs.element), onDevices.element),
    own,
  );
}

/** A prompt takes the place of all tensors, so the style sheet hides their fields while there is one. */
function tensorChoice(model, asked, kept = {}) {
  const inputs = inputChoice(model, asked.generate, kept.inputs);
  const expected = tensorFiles("expected", "Drop expected outputs here", model.outputs, kept.expected);
  const prompt = h("textarea.prompt", { rows: 3, placeholder: " " }, model.takesPrompts && asked.prompt);
  const most = wholeNumber(asked.max_tokens, 1, { placeholder: 16 });
  function read(body) {
    if (prompt.value) return { prompt: prompt.value, max_tokens: numberIn(most) };
    expected.addTo(body);
    return inputs.read(body);
  }
  return {
    inputs: [
      model.takesPrompts && [
        field("Prompt", prompt, "Every device is fed the baseline's answer, token by token."),
        h("div.fields.prompted", field("Max tokens", most)),
      ],
      h("div.stack.unprompted", inputs.element),
    ],
    expected: h(
      "div.stack.unprompted",
      h("p.muted", "Outputs from elsewhere take the place of that device."),
      expected.element,
    ),
    read,
    keep: () => [
      { prompt: prompt.value, max_tokens: numberIn(most), generate: inputs.settings() },
      { inputs: inputs.keep(), expected: expected.keep() },
    ],
  };
}

function runChoice(asked) {
  const repeat = wholeNumber(asked.repeat ?? 1, 1, { required: true });
  const steps = wholeNumber(asked.steps, 1, { placeholder: "automatic" });
  const stepsField = h("div.unprompted", field("Steps", steps, "Calls that share one state"));
  const sweep = check("Sweep odd shapes and padded masks", { checked: asked.sweep });
  return {
    element: card(
      "Runs",
      h("div.fields", field("Repeats", repeat, "Run again and again to catch a flaky fault"), stepsField),
      h("div.unprompted", sweep),
    ),
    allowSteps: (isAllowed) => (stepsField.hidden = !isAllowed),
    read: (isPrompted) => ({
      repeat: numberIn(repeat),
      ...(!isPrompted && { sweep: sweep.control.checked, steps: stepsField.hidden ? null : numberIn(steps) }),
    }),
  };
}
