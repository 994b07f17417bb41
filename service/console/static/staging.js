// Sorts chosen files into models. A model is {main, weights}, and one with no main file holds weights that match none.

const MAIN = ["xml", "onnx", "zip"];
const NEVER_WEIGHTS = ["json", "txt", "md", "jinja"];
const REFUSALS = new Map([["pt2", "a .pt2 can run code when it is loaded. Make an IR of it with `twinfer convert`"]]);

export const kindOf = (file) => file.name.split(".").pop().toLowerCase();

export const stemOf = (file) => file.name.replace(/\.[^.]*$/, "");

const sameName = (one, other) => one.name.toLowerCase() === other.name.toLowerCase();

/** An ONNX model may have any number of files of external data, and an IR has one .bin. */
export const canHold = ({ main }, file) =>
  main && (kindOf(main) === "onnx" || (kindOf(main) === "xml" && kindOf(file) === "bin"));

function isNamedFor({ main }, file) {
  const [name, stem] = [file.name, stemOf(main)].map((text) => text.toLowerCase());
  return kindOf(main) === "xml"
    ? name === `${stem}.bin`
    : [`${stem}.onnx`, `${stem}.data`].some((start) => name.startsWith(start));
}

export function giveWeights(model, file) {
  model.weights = [...model.weights.filter((other) => kindOf(model.main) === "onnx" && !sameName(other, file)), file];
}

/** Gives the models once these files have joined them, and what the user should know about that. */
export function stage(earlier, chosen) {
  const remarks = new Set();
  const leaveOut = (file, why) => remarks.add(`${file.name} was left out: ${why}.`);
  const files = chosen.filter((file) => {
    const isDouble = chosen.some((other) => other !== file && sameName(other, file));
    const refusal = isDouble ? "two files have that name. Choose one model at a time" : REFUSALS.get(kindOf(file));
    return !(refusal && leaveOut(file, refusal));
  });
  const isChosen = (file) => files.some((other) => sameName(other, file));

  // Weights go with the file that they came with: another file of its name may be another model.
  const replaced = earlier.filter(({ main }) => main && isChosen(main));
  for (const { main, weights } of replaced) {
    for (const { name } of weights.filter((file) => !isChosen(file))) {
      remarks.add(
        `${name} was removed, as it came with the earlier ${main.name}. Choose it again if it belongs to this one.`,
      );
    }
  }
  const added = files.filter((file) => MAIN.includes(kindOf(file))).map((main) => ({ main, weights: [] }));
  const models = [...earlier.filter((model) => model.main && !replaced.includes(model)), ...added];
  const waiting = earlier.flatMap(({ main, weights }) => (main ? [] : weights)).filter((file) => !isChosen(file));
  const [loneOnnx, hasOnnx] = [
    added.length === 1 && kindOf(added[0].main) === "onnx",
    models.some(({ main }) => kindOf(main) === "onnx"),
  ];

  for (const file of [...waiting, ...files.filter((each) => !MAIN.includes(kindOf(each)))]) {
    const mayBeWeights = !NEVER_WEIGHTS.includes(kindOf(file));
    const named = models.find((model) => canHold(model, file) && isNamedFor(model, file));
    const owner = mayBeWeights && (named ?? (loneOnnx && files.includes(file) && added[0]));
    if (owner) giveWeights(owner, file);
    else if (mayBeWeights && (hasOnnx || /(\.bin|data)$/i.test(file.name)))
      models.push({ main: null, weights: [file] });
    else leaveOut(file, "it is neither a model nor its weights");
  }
  return { models, remarks: [...remarks] };
}
