// "Compile again": the form as an earlier job had it, with that job's files.

import { byId, html, replace, say } from "./dom.js";
import { firstFew } from "./format.js";
import { setOptions } from "./options.js";
import { chooseTarget } from "./targets.js";

let source = null;
let hasLeftData = false;

export const sourceJob = () => source;

/** Whether the service could not load the job's model, so that what it needs is another. */
export const hasBadModel = (job) => job.error?.code === "invalid_model";

const baseName = (location) => location.split("/").at(-1);
const ticks = (part) => [...byId("source-files").querySelectorAll(`[name=${part}]`)];

/** The ticks of the earlier data files that a new file of this name may replace. A browser sends no folders. */
export const dataNamed = (name) => ticks("source_data").filter((tick) => baseName(tick.dataset.file) === name);

/** Without a job, the form is empty. */
export function fillFrom(job) {
  source = job;
  hasLeftData = false;
  const { shape_hints = {}, options = {}, target = "cpu", data_files = [], sample_files = [] } = job ?? {};
  const files = [...data_files.map(tick("source_data")), ...sample_files.map(tick("source_samples"))];
  replace(byId("source-files"), files);
  byId("source").hidden = !job;
  byId("source-files").hidden = !files.length;
  byId("more-files").open = files.length > 0;
  byId("shape_hints").value = Object.keys(shape_hints).length ? JSON.stringify(shape_hints) : "";
  setOptions(withoutImplied(options));
  byId("more-options").open = Object.keys(options).some((name) => name !== "precision");
  chooseTarget(target);
  describe();
}

/** A job lists the options that others imply. They would outlive the one that implied them. */
function withoutImplied(options) {
  const chosen = { ...options };
  if (options.require_full || options.verify === false) delete chosen.keep;
  if (options.format === "tvm") delete chosen.require_full;
  return chosen;
}

const tick = (part) => (file, position) =>
  html(
    "label",
    { class: "tick" },
    html("input", { type: "checkbox", checked: true, name: part, value: position, "data-file": file }),
    html("span", {}, `Keep ${file}`),
    html("small", { hidden: true }),
  );

/** Says what becomes of the earlier job's model and data, given the files that are chosen now. */
function describe() {
  const [model] = byId("model").files;
  const data = ticks("source_data");
  // A retrained model names the same data files as the old one, and would load them without complaint.
  const leavesData = Boolean(source && model) && !hasBadModel(source);
  if (leavesData !== hasLeftData) for (const tick of data) tick.checked = !leavesData;
  hasLeftData = leavesData;

  const names = [...byId("data").files].map((file) => file.name);
  const matches = names.map(dataNamed);
  const replaced = new Set(matches.filter(({ length }) => length === 1).flat());
  for (const tick of data) {
    tick.disabled = replaced.has(tick);
    say(tick.parentElement.lastChild, tick.disabled && "replaced by the new file");
  }
  const added = names.filter((_, position) => !matches[position].length);
  const warning = model
    ? "Keep the old model's data only if it is the new one's too."
    : added.length && `None of these files is replaced by ${firstFew(added)}: the names differ.`;
  say(byId("source-data-note"), data.length > replaced.size && warning);
  say(byId("source-text"), source && `Filled in from job ${source.id.slice(0, 8)}. ${modelInUse(model)}`);
}

const modelInUse = (chosen) =>
  chosen
    ? `${chosen.name} replaces ${source.model_name}.`
    : `It uses ${source.model_name}, unless you choose another model.`;

export function keepNoFiles() {
  for (const tick of byId("source-files").querySelectorAll("input")) tick.checked = false;
}

/** The parts of the request that name the earlier files. With none to use, that job may as well be gone. */
export function sourceParts() {
  if (!source || (byId("model").files.length && !byId("source-files").querySelector(":checked"))) return [];
  const kept = (part) => ticks(part).flatMap((tick) => (tick.checked ? [tick.value] : []));
  const choices = ["source_data", "source_samples"].map((part) => [part, kept(part).join() || "none"]);
  return [["source_job", source.id], ...choices];
}

for (const id of ["model", "data"]) byId(id).addEventListener("input", describe);
