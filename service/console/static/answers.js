// A diff on a prompt: each device's own answer, side by side, with the token at which it goes wrong.

import { h } from "./dom.js";
import { figure, plural, quoted } from "./format.js";
import { badge, card } from "./widgets.js";

export function answers({ prompt, results, baseline }) {
  const ordered = results.toSorted((a, b) => (b.device === baseline) - (a.device === baseline));
  return card(
    "Answers",
    h("h3", "Prompt", h("span.muted", ` of ${plural(prompt.tokens, "token")}`)),
    h("p.text", { "aria-label": "Prompt" }, prompt.text),
    h(
      "div.answers",
      ordered.map((result) => column(result, result.device === baseline)),
    ),
  );
}

/** What a device chose in place of the baseline's token. */
export function choiceOf({ position, expected, actual, margin }) {
  const lead = typeof margin === "number" ? `, which the baseline scores ${figure(margin)} higher` : "";
  return `At token ${position} it chooses ${quoted(actual ?? "")} in place of ${quoted(expected)}${lead}.`;
}

function column({ device, answer, first_mismatch_step: step, status }, isBaseline) {
  const tokens = answer?.tokens ?? [];
  const parting = tokens.find((token) => token.outcome !== "same");
  const wrong = tokens.find((token) => token.position === answer.first_wrong_token);
  const label = isBaseline
    ? badge("baseline")
    : !answer
      ? badge(status)
      : wrong
        ? badge("wrong", `wrong at token ${wrong.position}`)
        : step != null
          ? badge("wrong", `logits wrong at token ${step}`)
          : badge("match", parting ? "near tie" : "same");
  return h(
    "div.stack",
    { role: "group", "aria-label": `Answer of ${device}` },
    h("h3", device, label),
    answer?.text != null ? h("p.text", marked(answer.pieces, parting)) : h("p.muted", "It gave no answer of its own."),
    parting && parting !== wrong && h("p.muted", `${choiceOf(parting)} That is a near tie, and no fault.`),
    // After a near tie the device's own text has gone another way, so the wrong token is shown in the baseline's.
    wrong &&
      parting !== wrong && [
        h("p.muted", "Fed the baseline's tokens:"),
        h("p.text", marked(fedUpTo(tokens, wrong), wrong)),
      ],
    wrong && h("p", choiceOf(wrong)),
  );
}

const fedUpTo = (tokens, wrong) => [...tokens.slice(0, wrong.position).map((token) => token.expected), wrong.actual];

/** A token with no text of its own, such as the end of the answer, is marked by a sign. */
function marked(pieces, token) {
  if (!token) return pieces.join("");
  const [at, isWrong] = [token.position, token.outcome === "wrong"];
  const mark = h(
    isWrong ? "mark.bad" : "mark",
    { title: isWrong ? "the first wrong token" : "a near tie" },
    pieces[at] || "∅",
  );
  return [pieces.slice(0, at).join(""), mark, h("span.muted", pieces.slice(at + 1).join(""))];
}
