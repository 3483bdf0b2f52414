// The form that submits a job. It is never rebuilt, so what was typed outlives errors and other views.

import { ApiError, call, upload } from "./api.js";
import { byId, say } from "./dom.js";
import { acceptDrops } from "./drop.js";
import { bytes } from "./format.js";
import { poll } from "./poll.js";
import { loadTargets } from "./targets.js";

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

/** With a job's id, the form uses that job's upload in place of new files. */
export function showForm(sourceJobId, signal) {
  if (sourceJobId !== sourceJob) idempotencyKey = null;
  sourceJob = sourceJobId;
  byId("source").hidden = !sourceJob;
  byId("source-text").textContent =
    sourceJob && `Uses the model of job ${sourceJob.slice(0, 8)}, with the hints and options below.`;
  byId("drop-zone").hidden = byId("data-field").hidden = Boolean(sourceJob);
  poll(() => loadTargets().then(() => true), 2000, signal);
}

function options() {
  const invalid = (message) => new ApiError(message, "invalid_options");
  const example = 'Write an object such as {"max_batch_size": 32}, with straight double quotes.';
  let chosen;
  try {
    chosen = JSON.parse(byId("options").value.trim() || "{}");
  } catch (error) {
    throw invalid(`The other options are not valid JSON (${error.message}). ${example}`);
  }
  if (typeof chosen !== "object" || !chosen || Array.isArray(chosen)) {
    throw invalid(`The other options are not a JSON object. ${example}`);
  }
  for (const field of form.querySelectorAll("[data-option]")) {
    const isTick = field.type === "checkbox";
    const value = isTick ? field.checked : field.value.trim();
    if (value === (isTick ? field.defaultChecked : "")) continue;
    if (field.id in chosen && String(chosen[field.id]) !== String(value)) {
      throw invalid(`${field.id} has one value in its own field and another in the JSON. Keep one.`);
    }
    chosen[field.id] = value;
  }
  return chosen;
}

function parts() {
  if (!sourceJob && !byId("model").files.length) throw new ApiError("Choose an ONNX file.", "invalid_model");
  const body = new FormData();
  body.append("shape_hints", byId("shape_hints").value);
  body.append("target", byId("target").value);
  body.append("options", JSON.stringify(options()));
  if (sourceJob) body.append("source_job", sourceJob);
  for (const part of sourceJob ? ["samples"] : ["model", "data", "samples"]) {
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
  return upload(body, idempotencyKey, showProgress, signal);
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
  const named = [...form.querySelectorAll("[data-option]")].find(
    (field) => field.value && message.startsWith(`Option ${field.id} `),
  );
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
    idempotencyKey = null;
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
byId("model").addEventListener("input", () => sourceJob && (location.hash = "#/"));
byId("upload-stop").addEventListener("click", () => sending.abort(new ApiError("The upload was stopped.")));
byId("clear-files").addEventListener("click", () => {
  byId("data").value = byId("samples").value = "";
  idempotencyKey = null;
});
addEventListener("beforeunload", (event) => sending && event.preventDefault());
acceptDrops(form, showError);
