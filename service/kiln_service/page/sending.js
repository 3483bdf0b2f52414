// One upload, with its progress bar and its Stop button.

import { ApiError, call, upload } from "./api.js";
import { byId } from "./dom.js";
import { bytes } from "./format.js";

/** Gives the job that the request's parts became. */
export async function send(body, idempotencyKey) {
  const stop = new AbortController();
  byId("upload-stop").onclick = () => stop.abort();
  byId("upload-bar").removeAttribute("value");
  byId("upload-text").textContent = "Starting…";
  // A browser reads no answer until it has sent everything, so the key and the size are checked first.
  const limit = (await call("limits")).max_upload_bytes;
  const size = [...body.values()].reduce((total, part) => total + (part.size ?? 0), 0);
  if (size > limit)
    throw new ApiError(`The files have ${bytes(size)}, and this service takes ${bytes(limit)}.`);
  try {
    return await upload(body, idempotencyKey, showProgress, stop.signal);
  } catch (error) {
    if (stop.signal.aborted) return jobDespiteStop(idempotencyKey);
    throw error;
  }
}

/** The service may have had the last byte before Stop was pressed. */
async function jobDespiteStop(idempotencyKey) {
  const wasWhole = byId("upload-bar").value === 1;
  for (let looks = wasWhole ? 6 : 1; looks > 0; looks--) {
    await new Promise((resolve) => setTimeout(resolve, 500));
    const { jobs } = await call(`jobs?idempotency_key=${idempotencyKey}`);
    if (jobs.length) return jobs[0];
  }
  const doubt = " All of it had been sent, so it may yet become a job. The list will show it.";
  throw new ApiError(`The upload was stopped.${wasWhole ? doubt : ""}`);
}

function showProgress(sent, total) {
  byId("upload-bar").value = sent / total;
  byId("upload-text").textContent = sent < total ? `${bytes(sent)} of ${bytes(total)}` : "Storing…";
}
