// The form that submits a job. What was typed outlives errors and other views, until it has become a job.

import { ApiError, call } from "./api.js";
import { byId, html, keepingFocus, replace } from "./dom.js";
import { acceptDrops } from "./drop.js";
import { showError } from "./form-error.js";
import { optionsJson } from "./options.js";
import { poll } from "./poll.js";
import { send } from "./sending.js";
import { fillFrom, hasBadModel, keepNoFiles, sourceJob, sourceParts } from "./source.js";
import { loadTargets } from "./targets.js";

const form = byId("submit-form");
const news = byId("upload-news");

let sending = null; // While an upload runs: the promise of whether it becomes a job.
let awaitedSource = null; // The id of a job that the form is about to be filled from.
let lastJob = null; // The id of the job that the form became, until the form is touched.
let idempotencyKey = null; // Kept until the form changes, so that sending it again makes no second job.

/** With a job's id, the form is filled in as that job was, unless it is already. */
export function showForm(sourceJobId, signal) {
  const id = sourceJobId !== sourceJob()?.id && sourceJobId;
  const upload = sending;
  awaitedSource = id;
  signal.addEventListener("abort", () => (awaitedSource = null));
  tell(id && upload && `${modelName()} is still being sent. The form is filled in once it has arrived.`);
  showState();
  const look = async () => {
    await loadTargets();
    if (id) await takeUp(id, upload, signal);
    else if (lastJob) await takeBack(lastJob, signal);
    return true;
  };
  poll(look, 2000, signal);
}

async function takeUp(id, upload, signal) {
  const isFree = (await upload) ?? true; // A failed upload keeps the form, with its files and its error.
  const job = isFree && (await find(id));
  if (signal.aborted) return;
  awaitedSource = null;
  showState();
  if (job) return startFrom(job);
  leaveAgainAddress();
  if (isFree) showError(`There is no job ${id} to compile again. It may have expired.`);
}

/** After a file that was no model, the way back leads to the form as it was sent. */
async function takeBack(id, signal) {
  const job = await find(id);
  if (job && hasBadModel(job) && lastJob === id && !signal.aborted) startFrom(job);
}

async function find(id) {
  try {
    return await call(`jobs/${id}`);
  } catch (error) {
    if (error.code === "job_not_found") return null;
    throw error;
  }
}

function startFrom(job) {
  form.reset();
  noteChange();
  fillFrom(job);
  showError("");
}

function noteChange() {
  lastJob = idempotencyKey = null;
}

/** So that a reload does not fill the form from a job that it no longer shows. */
const leaveAgainAddress = () => history.replaceState(null, "", location.hash.replace(/^[^?]*/, "#/"));

const modelName = () => byId("model").files[0]?.name ?? sourceJob()?.model_name;

function parts() {
  if (!modelName()) {
    const [data] = byId("data").files;
    const advice = data ? ` ${data.name} counts as external data. If it is the model, export it to ONNX.` : "";
    throw new ApiError(`Choose an ONNX file.${advice}`, "invalid_model");
  }
  const body = new FormData();
  body.append("shape_hints", byId("shape_hints").value);
  body.append("target", byId("target").value);
  body.append("options", optionsJson());
  for (const [part, text] of sourceParts()) body.append(part, text);
  for (const part of ["model", "data", "samples"]) {
    for (const file of byId(part).files) body.append(part, file);
  }
  return body;
}

function showState() {
  keepingFocus(form, byId(sending ? "upload-stop" : "submit"), () => {
    byId("submit-fields").disabled = Boolean(sending || awaitedSource);
    byId("submit").disabled = Boolean(awaitedSource);
    byId("submit").hidden = Boolean(sending);
    byId("upload").hidden = !sending;
  });
}

/** News of an upload, for someone who has gone on to something else. */
function tell(text, link, isError = false) {
  replace(news, text, link && [" ", link]);
  news.hidden = !text;
  news.classList.toggle("error", isError);
}

/** Whether the upload became a job. */
async function submit(body) {
  const name = modelName();
  idempotencyKey ??= crypto.getRandomValues(new Uint32Array(4)).join("-");
  let job, failure;
  try {
    job = await send(body, idempotencyKey);
  } catch (error) {
    failure = error;
  }
  sending = null;
  showState();
  const isElsewhere = byId("home").hidden || awaitedSource;
  if (job) {
    startFrom(null);
    lastJob = job.id;
    if (isElsewhere) tell(`${name} has arrived.`, html("a", { href: `#/jobs/${job.id}` }, "See its job"));
    else location.hash = `#/jobs/${job.id}`;
  } else {
    const message = isElsewhere ? `${name} did not become a job. ${failure.message}` : failure.message;
    tell(byId("home").hidden && message, html("a", { href: "#/" }, "Back to the form"), true);
    showError(message, failure.code);
  }
  return Boolean(job);
}

form.addEventListener("submit", (event) => {
  event.preventDefault();
  if (sending) return;
  try {
    sending = submit(parts());
    showError("");
    showState();
  } catch (error) {
    showError(error.message, error.code);
  }
});
form.addEventListener("input", noteChange);
byId("clear-form").addEventListener("click", () => {
  startFrom(null);
  leaveAgainAddress();
  byId("model").focus();
});
byId("clear-files").addEventListener("click", () => {
  keepNoFiles();
  for (const input of [byId("data"), byId("samples")]) {
    input.value = "";
    input.dispatchEvent(new Event("input", { bubbles: true }));
  }
});
news.addEventListener("click", ({ target }) => target.matches("a") && tell(""));
addEventListener("beforeunload", (event) => sending && event.preventDefault());
acceptDrops(form, showError);
