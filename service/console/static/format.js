export const count = (n) => n.toLocaleString("en");

export const plural = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;

export const shape = (sizes) => `[${sizes.join(", ")}]`;

export const list = (items) => new Intl.ListFormat("en").format(items);

export const when = (seconds) =>
  new Date(seconds * 1000).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

export const duration = (seconds) => (seconds < 1 ? `${figure(seconds * 1000)} ms` : `${figure(seconds)} s`);

export const percent = (share) => `${figure(100 * share)}%`;

/** Plugin options, as they are typed. */
export const options = (byKey) =>
  Object.entries(byKey)
    .map((pair) => pair.join("="))
    .join(" ");

export function bytes(size, digits = 3) {
  const power = Math.min(Math.floor(Math.log10(size || 1) / 3), 4);
  return `${Number((size / 1000 ** power).toPrecision(digits))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

/** A string in quotes, with escapes for the characters that look like nothing, or like a space. */
export const quoted = (text) =>
  JSON.stringify(text).replace(/(?! )[\p{C}\p{Z}]/gu, (letter) => `\\u{${letter.codePointAt(0).toString(16)}}`);

/** A tensor's element, which the server has given as text. */
export const element = (text, datatype) => (datatype === "BYTES" ? quoted(text) : text);

/** Three digits. The API spells NaN and the infinities as strings. */
export function figure(value) {
  if (typeof value !== "number" || value === 0) return String(value);
  const size = Math.abs(value);
  return size < 1e-3 || size >= 1e6 ? value.toExponential(2) : String(Number(value.toPrecision(3)));
}
