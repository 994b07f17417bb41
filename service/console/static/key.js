// The API key. It is kept for this tab only, and never goes in an address.

import { fill, h } from "./dom.js";

const STORED = "twinfer-key";
const HEADER = "X-API-Key";
let asking = null;

export function keyHeaders() {
  const key = sessionStorage.getItem(STORED);
  return key ? { [HEADER]: key } : {};
}

/** Whether there is another key to try than the one in the refused headers. Calls refused together share a dialog. */
export async function askForKey(admin, refused) {
  if (keyHeaders()[HEADER] !== refused[HEADER]) return true;
  asking ??= dialog(admin).finally(() => (asking = null));
  return asking;
}

/** Why the server would not take this key, or null if it would. */
async function faultOf(key, admin) {
  const reply = await fetch("v2/access", { headers: { [HEADER]: key } }).catch(() => null);
  if (reply?.status === 401) return "That key is wrong.";
  if (!reply?.ok) return "The server could not check the key.";
  return admin && !(await reply.json()).admin ? "That is not the admin key." : null;
}

/** The key in use is replaced only by one that the server has accepted. The admin key can do all that the other can. */
function dialog(admin) {
  const input = h("input", { type: "password", required: true, pattern: "[ -~]+", autocomplete: "off" });
  const complaint = h("p.notice.bad", { role: "alert", hidden: true });
  async function accept(event) {
    event.preventDefault();
    const key = input.value.trim();
    const fault = await faultOf(key, admin);
    if (fault) {
      fill(complaint, fault).hidden = false;
      return input.select();
    }
    sessionStorage.setItem(STORED, key);
    box.close("given");
  }
  const box = h(
    "dialog",
    { "aria-labelledby": "key-title" },
    h(
      "form.stack",
      { onsubmit: accept },
      h("h2", { id: "key-title" }, admin ? "This needs the admin key" : "This server needs an API key"),
      complaint,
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
