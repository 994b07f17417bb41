// The public API. In a file written by --html, the replies come from the page instead.

import { bytes } from "./format.js";
import { askForKey, keyHeaders } from "./key.js";

const saved = JSON.parse(document.getElementById("saved")?.textContent ?? "null");
const UNREACHABLE = "The server cannot be reached, or closed the connection.";
const GONE = "This job has been deleted, or was removed to make room for newer ones.";

export const isSaved = saved !== null;

export const NOT_SAVED = "This file holds only part of the results. A server's console shows all of them.";

export const modelPath = (name, version) =>
  `v2/models/${encodeURIComponent(name)}${version ? `/versions/${encodeURIComponent(version)}` : ""}`;

export const jobPath = (id) => `v2/jobs/${encodeURIComponent(id)}`;

/** The saved replies to requests that had at least these parameters. */
export const savedReplies = (path, query) =>
  saved.filter((entry) => entry.path === path && Object.entries(query).every(([k, v]) => entry.query[k] === v));

export const canGet = (path, query) => !isSaved || savedReplies(path, query).length > 0;

/** Whether the same call could go better later. */
export const mayPass = ({ status }) => !(status >= 400 && status < 500) || status === 429;

export async function get(path, query = {}) {
  return isSaved ? fromPage(path, query) : JSON.parse(await getText(path, query));
}

export async function getText(path, query) {
  return isSaved ? fromPage(path, query) : (await getBlob(path, query)).text();
}

export async function getBlob(path, query = {}) {
  if (isSaved) return new Blob([Uint8Array.from(atob(fromPage(path, query)), (letter) => letter.charCodeAt(0))]);
  return call("GET", `${path}?${new URLSearchParams(Object.entries(query).filter(([, value]) => value != null))}`);
}

/** The body is a form, or else is sent as JSON. `onProgress` is told what fraction has been sent. */
export async function send(method, path, body = {}, onProgress = null) {
  const reply = await call(method, path, body instanceof FormData ? body : JSON.stringify(body), onProgress);
  return reply.size ? JSON.parse(await reply.text()) : null;
}

/** Posts a form, once it is known that the server will take it. `isUpload` is for a model, which needs the admin key. */
export async function sendFiles(path, form, onProgress, isUpload = false) {
  const access = await get("v2/access");
  const size = [...form.values()].reduce((sum, part) => sum + (part.size ?? 0), 0);
  const [limit, flag] = isUpload ? [access.max_upload, "--max-upload"] : [access.max_body, "--max-body"];
  if (size > limit)
    throw new Error(`The files take ${bytes(size)}, and this server's limit is ${bytes(limit)} (${flag}).`);
  if (isUpload && !access.admin && !(await askForKey(true, keyHeaders()))) throw keyRefusal(403);
  return send("POST", path, form, onProgress);
}

/** Yields the server-sent events of a reply. */
export async function* stream(path, body, signal) {
  const lost = (error) => Promise.reject(signal.aborted ? error : new Error(UNREACHABLE));
  const response = await withKey(async (headers) => {
    const reply = await fetch(path, { method: "POST", headers, body: JSON.stringify(body), signal }).catch(lost);
    return { status: reply.status, response: reply };
  });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ;) {
    const { done, value } = await reader.read().catch(lost);
    if (done) throw new Error(UNREACHABLE);
    const frames = (rest + value).split("\n\n");
    rest = frames.pop();
    for (const data of frames.map((frame) => frame.replace(/^data: /, ""))) {
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}

function fromPage(path, query) {
  const [entry] = savedReplies(path, query);
  if (!entry) throw new Error(NOT_SAVED);
  return entry.reply;
}

const call = (method, url, body, onProgress) => withKey((headers) => exchange(method, url, headers, body, onProgress));

/** Makes an attempt, and again with another key for as long as the key is what is wrong. */
async function withKey(attempt) {
  for (;;) {
    const headers = keyHeaders();
    const { status, response } = await attempt(headers);
    if (status < 400) return response;
    const message = await errorIn(response, status);
    const wantsKey = status === 401 || (status === 403 && message.includes("admin key"));
    if (!wantsKey) throw refusal(status, message.startsWith("there is no job") ? GONE : message);
    if (!(await askForKey(status === 403, headers))) throw keyRefusal(status);
  }
}

const refusal = (status, message) => Object.assign(new Error(message), { status });

const keyRefusal = (status) =>
  refusal(status, status === 403 ? "This needs the admin key." : "This server needs an API key.");

// Not fetch, which cannot report an upload's progress.
function exchange(method, url, headers, body, onProgress) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open(method, url);
    request.responseType = "blob";
    for (const header of Object.entries(headers)) request.setRequestHeader(...header);
    if (onProgress) request.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    request.onload = () => resolve(request);
    request.onerror = () => reject(new Error(UNREACHABLE));
    request.send(body);
  });
}

async function errorIn(response, status) {
  try {
    const { error } = JSON.parse(await response.text());
    return String(error.message ?? error);
  } catch {
    return `The server answered with status ${status}.`; // a proxy's own page
  }
}
