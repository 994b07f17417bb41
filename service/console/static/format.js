export const count = (n) => n.toLocaleString("en");

export const plural = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;

export const shape = (sizes) => `[${sizes.join(", ")}]`;

export const list = (items) => new Intl.ListFormat("en").format(items);

export const when = (seconds) =>
  new Date(seconds * 1000).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });

export const duration = (seconds) => (seconds < 1 ? `${figure(seconds * 1000)} ms` : `${figure(seconds)} s`);

export function bytes(size) {
  const power = Math.floor(Math.log10(size || 1) / 3);
  return `${figure(size / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

/** Three digits. The API spells NaN and the infinities as strings. */
export function figure(value) {
  if (typeof value !== "number" || value === 0) return String(value);
  const size = Math.abs(value);
  return size < 1e-3 || size >= 1e6 ? value.toExponential(2) : String(Number(value.toPrecision(3)));
}
