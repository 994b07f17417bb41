// The public API. In a file written by --html, the replies come from the page instead.

import { askForKey, keyHeaders } from "./key.js";

const saved = JSON.parse(document.getElementById("saved")?.textContent ?? "null");

export const isSaved = saved !== null;

export const modelPath = (name, version) =>
  `v2/models/${encodeURIComponent(name)}${version ? `/versions/${encodeURIComponent(version)}` : ""}`;

export const jobPath = (id) => `v2/jobs/${encodeURIComponent(id)}`;

/** The saved replies to requests that had at least these parameters. */
export const savedReplies = (path, query) =>
  saved.filter((entry) => entry.path === path && Object.entries(query).every(([k, v]) => entry.query[k] === v));

export const canGet = (path, query) => !isSaved || savedReplies(path, query).length > 0;

export async function get(path, query = {}) {
  return isSaved ? fromPage(path, query) : JSON.parse(await getText(path, query));
}

export async function getText(path, query) {
  return isSaved ? fromPage(path, query) : (await getBlob(path, query)).text();
}

export async function getBlob(path, query) {
  if (isSaved) return new Blob([Uint8Array.from(atob(fromPage(path, query)), (letter) => letter.charCodeAt(0))]);
  return call("GET", `${path}?${new URLSearchParams(query)}`);
}

/** The body is a form, or else is sent as JSON. `onProgress` is told what fraction has been sent. */
export async function send(method, path, body = {}, onProgress = null) {
  const reply = await call(method, path, body instanceof FormData ? body : JSON.stringify(body), onProgress);
  return reply.size ? JSON.parse(await reply.text()) : null;
}

function fromPage(path, query) {
  const [entry] = savedReplies(path, query);
  if (!entry) throw new Error("This file holds only part of the results. A server's console shows all of them.");
  return entry.reply;
}

async function call(method, url, body, onProgress) {
  for (;;) {
    const headers = keyHeaders();
    const { status, response } = await exchange(method, url, headers, body, onProgress);
    if (status < 400) return response;
    const message = await errorIn(response, status);
    const wantsKey = status === 401 || (status === 403 && message.includes("admin key"));
    if (!wantsKey || !(await askForKey(status === 403, headers))) throw new Error(message);
  }
}

// Not fetch, which cannot report an upload's progress.
function exchange(method, url, headers, body, onProgress) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open(method, url);
    request.responseType = "blob";
    for (const header of Object.entries(headers)) request.setRequestHeader(...header);
    if (onProgress) request.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    request.onload = () => resolve(request);
    request.onerror = () => reject(new Error("The server cannot be reached, or closed the connection."));
    request.send(body);
  });
}

async function errorIn(response, status) {
  try {
    return String(JSON.parse(await response.text()).error);
  } catch {
    return `The server answered with status ${status}.`; // a proxy's own page
  }
}
