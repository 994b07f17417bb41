// The server words its messages for programs' authors. This rewords them for a page, and leaves quoted names alone.

import { h } from "./dom.js";
import { bytes, count, list } from "./format.js";

const QUOTED = String.raw`'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"`;
const SIZE = /\d[\d,]{3,}(?= bytes\b)|(?<=\bend at byte |\blimit of (?=[\d,]+ \(--max))\d[\d,]{3,}/g;
const COUNTED = "layer|trial|run|step|fault|case|element|input|output|token|tensor|part|byte|value";
const OPENING = /^(the|there|an?|this|its?|no|nothing|only|both|model|version|input|output|tensor|found|expected) /;

/** What the forms call the keys of a request. */
const TERMS = new Map([
  ["expected", "the expected data"],
  ["generate.shapes", "their shapes"],
  ["max_tokens", "Max tokens"],
  ...["prompt", "steps", "sweep", "inputs", "shapes"].map((word) => [word, word]),
]);

const numberIn = (text) => Number(text.replace(/\D/g, ""));

const listIn = (text) => list(text.match(new RegExp(QUOTED, "g")).map((item) => item.slice(1, -1)));

/** Each is a pattern, and what takes its place. The first that matches at a place wins. */
const rules = (size) => [
  [String.raw`\[(?:${QUOTED})(?:, (?:${QUOTED}))*\]`, listIn],
  [String.raw`(?<!\w)(?:${QUOTED})(?!\w)`, (name) => name],
  [String.raw`(?<=\b(?:has|found) )\[\]`, () => "none"],
  ["`[^`]+`", (text) => TERMS.get(text.slice(1, -1)) ?? h("code", text.slice(1, -1))],
  [String.raw`\bgenerate\.shapes\b`, (key) => TERMS.get(key)],
  [String.raw`(?<![\w-])--[a-z][a-z-]+`, (flag) => h("code.whole", flag)],
  [String.raw` \(offset \d+, size \d+\)`, () => ""],
  [String.raw`\d[\d,]{3,} bytes\b|(?<=\bend at )byte \d[\d,]{3,}|(?<=\blimit of )\d{4,}(?= \(--max)`, size],
  [String.raw`(?<![\w.,])1 (?:${COUNTED})s\b`, (text) => text.slice(0, -1)],
];

/** Gives text and elements. */
export function prose(message) {
  const active = rules(sizeWriter(message));
  const pattern = new RegExp(active.map(([source]) => `(${source})`).join("|"), "g");
  const parts = [];
  let end = 0;
  for (const match of message.matchAll(pattern)) {
    const [, rewrite] = active[match.slice(1).findIndex((group) => group !== undefined)];
    parts.push(message.slice(end, match.index), rewrite(match[0]));
    end = match.index + match[0].length;
  }
  const [first, ...rest] = [...parts, message.slice(end)].filter(Boolean);
  return [
    typeof first === "string" ? first.replace(OPENING, (word) => word[0].toUpperCase() + word.slice(1)) : first,
    rest,
  ];
}

/** Sizes get as many digits as it takes to tell those of one message apart. */
function sizeWriter(message) {
  const sizes = new Set(message.match(SIZE)?.map(numberIn));
  let digits = 3;
  while (new Set([...sizes].map((size) => bytes(size, digits))).size < sizes.size && digits < 16) digits++;
  return (text) => h("span.whole", { title: `${count(numberIn(text))} bytes` }, bytes(numberIn(text), digits));
}
