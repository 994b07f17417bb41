import { fill } from "./dom.js";

const STORED = "twinfer-theme";
const system = matchMedia("(prefers-color-scheme: dark)");

export const chosenTheme = () => localStorage.getItem(STORED) ?? (system.matches ? "dark" : "light");

/** Follows the system until the button is pressed. Plots listen for "theme" on the document. */
export function setUpTheme(button) {
  const root = document.documentElement;
  const apply = () => {
    root.dataset.theme = chosenTheme();
    fill(button, root.dataset.theme === "dark" ? "Light theme" : "Dark theme");
    document.dispatchEvent(new Event("theme"));
  };
  button.addEventListener("click", () => {
    localStorage.setItem(STORED, root.dataset.theme === "dark" ? "light" : "dark");
    apply();
  });
  system.addEventListener("change", apply);
  apply();
}
