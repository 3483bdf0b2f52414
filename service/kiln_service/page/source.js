// "Compile again": the form as an earlier job had it, with that job's files.

import { byId, html, replace } from "./dom.js";
import { fillOptions } from "./options.js";
import { chooseTarget } from "./targets.js";

/** Without a job, the form takes a new model. */
export function showSource(job) {
  byId("source").hidden = byId("source-files").hidden = !job;
  byId("drop-zone").hidden = Boolean(job);
  replace(byId("source-files"), job && earlierFiles(job));
  if (!job) return;
  byId("source-text").textContent = `Uses ${job.model_name}, as uploaded for job ${job.id.slice(0, 8)}.`;
  byId("shape_hints").value = Object.keys(job.shape_hints).length ? JSON.stringify(job.shape_hints) : "";
  byId("more-files").open = job.data_files.length + job.sample_files.length > 0;
  fillOptions(job.options);
  chooseTarget(job.target);
}

const earlierFiles = ({ data_files, sample_files }) => [
  data_files.length > 0 && html("p", { class: "muted" }, `That job's data is used: ${data_files.join(", ")}.`),
  sample_files.map((name, position) =>
    html(
      "label",
      { class: "tick" },
      html("input", { type: "checkbox", checked: true, value: position }),
      `Keep ${name}`,
    ),
  ),
];

/** The positions of the earlier samples that are to be used again. */
export const keptSamples = () => [...byId("source-files").querySelectorAll(":checked")].map((box) => box.value);
