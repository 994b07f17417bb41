// The API key. It is kept for this tab only, and never goes in an address.

import { h } from "./dom.js";

const STORED = "twinfer-key";
let asking = null;

export function keyHeaders() {
  const key = sessionStorage.getItem(STORED);
  return key ? { "X-API-Key": key } : {};
}

/** Whether there is another key to try than the one in the refused headers. Calls refused together share a dialog. */
export async function askForKey(admin, refused) {
  if (keyHeaders()["X-API-Key"] !== refused["X-API-Key"]) return true;
  asking ??= dialog(admin, "X-API-Key" in refused).finally(() => (asking = null));
  return asking;
}

function dialog(admin, wasWrong) {
  const input = h("input", { type: "password", required: true, pattern: "[ -~]+", autocomplete: "off" });
  const accept = (event) => {
    event.preventDefault();
    sessionStorage.setItem(STORED, input.value.trim());
    box.close("given");
  };
  const box = h(
    "dialog",
    { "aria-labelledby": "key-title" },
    h(
      "form.stack",
      { onsubmit: accept },
      h("h2", { id: "key-title" }, admin ? "This needs the admin key" : "This server needs an API key"),
      wasWrong && h("p.notice.bad", admin ? "The key in use may not do this." : "That key is wrong."),
      h("label.field", "Key", input),
      h("p.muted", "It is kept until this tab is closed."),
      h(
        "div.row",
        h("button.primary", "Continue"),
        h("button", { type: "button", onclick: () => box.close() }, "Cancel"),
      ),
    ),
  );
  document.body.append(box);
  box.showModal();
  return new Promise((resolve) =>
    box.addEventListener("close", () => {
      box.remove();
      resolve(box.returnValue === "given");
    }),
  );
}
