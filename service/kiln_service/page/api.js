// Calls to the HTTP API. Paths are relative, so that the page also works below a proxy's prefix.

import { askForKey, currentKey } from "./key.js";

const STALL_MS = 60_000;

export class ApiError extends Error {
  constructor(message, code) {
    super(message);
    this.code = code;
  }
}

const unreachable = () => new ApiError("The service cannot be reached.", "unreachable");

const bearer = (key) => (key ? { Authorization: `Bearer ${key}` } : {});

/** A proxy's errors are not problem documents. */
function refusal(status, type, body) {
  if (type !== "application/problem+json") return new ApiError(`The service answered with status ${status}.`);
  const { detail, code } = JSON.parse(body);
  return new ApiError(detail, code);
}

/** The body of the answer. If the service wants a key, this asks for one and tries again. */
export async function callText(path, method = "GET", headers = {}) {
  const key = currentKey();
  let response, body;
  try {
    const signal = AbortSignal.timeout(STALL_MS);
    response = await fetch(path, { method, headers: { ...headers, ...bearer(key) }, cache: "no-store", signal });
    body = await response.text();
  } catch {
    throw unreachable();
  }
  if (response.ok) return body;
  if (response.status !== 401) throw refusal(response.status, response.headers.get("Content-Type"), body);
  await askForKey(key);
  return callText(path, method, headers);
}

export const call = async (path, method) => JSON.parse(await callText(path, method));

/** Posts the form and gives the job. Unlike fetch, XMLHttpRequest tells how much has been sent. */
export function upload(form, idempotencyKey, onProgress, signal) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open("POST", "compile");
    const headers = { ...bearer(currentKey()), "Idempotency-Key": idempotencyKey };
    for (const [name, value] of Object.entries(headers)) request.setRequestHeader(name, value);
    request.upload.onprogress = (event) => onProgress(event.loaded, event.total);
    request.onload = () => {
      if (request.status === 202) resolve(JSON.parse(request.responseText));
      else reject(refusal(request.status, request.getResponseHeader("Content-Type"), request.responseText));
    };
    request.onerror = () =>
      reject(
        new ApiError(
          "The upload broke off. Press Compile to send it again. If a file has changed on disk, choose it again.",
        ),
      );
    request.onabort = () => reject(signal.reason);
    signal.throwIfAborted();
    signal.onabort = () => request.abort();
    request.send(form);
  });
}
