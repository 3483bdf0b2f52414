// The form that submits a job. What was typed outlives errors and other views, until it has become a job.

import { ApiError, call, upload } from "./api.js";
import { byId, say } from "./dom.js";
import { acceptDrops } from "./drop.js";
import { bytes } from "./format.js";
import { chosenOptions, optionFields } from "./options.js";
import { poll } from "./poll.js";
import { keptSamples, showSource } from "./source.js";
import { chooseTarget, loadTargets } from "./targets.js";

const FIELD_AT_FAULT = {
  invalid_model: "model",
  invalid_shape_hints: "shape_hints",
  invalid_target: "target",
  invalid_options: "options",
};

const form = byId("submit-form");

let sourceJob = null;
let sending = null;
let idempotencyKey = null; // Kept until the form changes, so that sending it again makes no second job.

/** With a job's id, the form is filled in as that job was, and uses its files. */
export function showForm(sourceJobId, signal) {
  if (sourceJobId || sourceJob) clear();
  byId("submit-fields").disabled = byId("submit").disabled = Boolean(sourceJobId);
  const look = async () => {
    await loadTargets();
    if (sourceJobId) await takeUp(sourceJobId, signal);
    return true;
  };
  poll(look, 2000, signal);
}

async function takeUp(id, signal) {
  try {
    const job = await call(`jobs/${id}`);
    if (signal.aborted) return;
    sourceJob = job.id;
    showSource(job);
  } catch (error) {
    if (error.code !== "job_not_found") throw error;
    showError(`${error.message} Choose the model again.`, "invalid_model");
  }
  byId("submit-fields").disabled = byId("submit").disabled = false;
}

function clear() {
  form.reset();
  for (const section of form.querySelectorAll("details")) section.open = false;
  sourceJob = idempotencyKey = null;
  showSource(null);
  chooseTarget("cpu");
  showError("");
}

/** A new model has nothing to do with the job that the form was filled from. */
function leaveSource() {
  const chosen = new DataTransfer();
  chosen.items.add(byId("model").files[0]);
  clear();
  byId("model").files = chosen.files;
  history.replaceState(null, "", "#/");
}

function parts() {
  if (!sourceJob && !byId("model").files.length) throw new ApiError("Choose an ONNX file.", "invalid_model");
  const body = new FormData();
  body.append("shape_hints", byId("shape_hints").value);
  body.append("target", byId("target").value);
  body.append("options", JSON.stringify(chosenOptions()));
  if (sourceJob) {
    body.append("source_job", sourceJob);
    body.append("source_samples", keptSamples().join());
  }
  for (const part of ["model", "data", "samples"]) {
    for (const file of byId(part).files) body.append(part, file);
  }
  return body;
}

async function send(body, signal) {
  // A browser reads no answer until it has sent everything, so the key and the size are checked first.
  const limit = (await call("limits")).max_upload_bytes;
  const size = [...body.values()].reduce((total, part) => total + (part.size ?? 0), 0);
  if (size > limit)
    throw new ApiError(`The files have ${bytes(size)}, and this service takes ${bytes(limit)}.`);
  idempotencyKey ??= crypto.getRandomValues(new Uint32Array(4)).join("-");
  try {
    return await upload(body, idempotencyKey, showProgress, signal);
  } catch (error) {
    if (signal.aborted) return jobDespiteStop();
    throw error;
  }
}

/** The service may have had the last byte before Stop was pressed. */
async function jobDespiteStop() {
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

function showSending(isSending) {
  byId("submit-fields").disabled = byId("submit").hidden = isSending;
  byId("upload").hidden = !isSending;
  byId("upload-bar").removeAttribute("value");
  byId("upload-text").textContent = "Starting…";
}

function fieldAtFault(message, code) {
  const named = optionFields.find((field) => field.value && message.startsWith(`Option ${field.id} `));
  return named ?? byId(FIELD_AT_FAULT[code]);
}

/** Below the field at fault, or else above the button. */
function showError(message, code) {
  const notice = byId("submit-error");
  const field = fieldAtFault(message, code);
  (field?.closest(".pair") ?? field?.closest(".field") ?? byId("submit-fields")).after(notice);
  say(notice, message);
  form.querySelector("[aria-invalid]")?.removeAttribute("aria-invalid");
  if (field) {
    field.setAttribute("aria-invalid", "true");
    field.closest("details")?.setAttribute("open", "");
    field.focus();
  }
  if (message) notice.scrollIntoView({ block: "nearest" });
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (sending) return;
  sending = new AbortController();
  showError("");
  showSending(true);
  try {
    const job = await send(parts(), sending.signal);
    clear();
    location.hash = `#/jobs/${job.id}`;
    showSending(false);
  } catch (error) {
    showSending(false);
    showError(error.message, error.code);
  } finally {
    sending = null;
  }
});
form.addEventListener("input", () => (idempotencyKey = null));
byId("model").addEventListener("input", () => sourceJob && leaveSource());
byId("upload-stop").addEventListener("click", () => sending.abort());
byId("clear-files").addEventListener("click", () => {
  byId("data").value = byId("samples").value = "";
  idempotencyKey = null;
});
addEventListener("beforeunload", (event) => sending && event.preventDefault());
acceptDrops(form, showError);
