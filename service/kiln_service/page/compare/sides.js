// What was asked of each job and what its own compile found, which needs no worker.

import { html } from "../dom.js";
import * as format from "../format.js";
import { card, jobName, jobPrecision, note, table } from "../widgets.js";
import { about } from "./picker.js";

// These steer or label a job, and do not change what it builds.
const NOT_OF_THE_BUILD = new Set(["model_id", "timeout_seconds", "cache"]);

const spelled = (value) => (typeof value === "string" ? value : JSON.stringify(value));

const hints = ({ shape_hints }) =>
  Object.entries(shape_hints)
    .map(([name, hint]) => `${name}=${spelled(hint)}`)
    .join(", ") || "none";

function ownSpeed({ summary: { speedup, speedup_interval } }) {
  if (speedup == null) return "not timed";
  return [format.ratio(speedup), html("small", {}, speedup_interval?.map(format.ratio).join(" to "))];
}

const ownError = ({ summary: { max_error, verified } }) => [
  max_error == null ? "not measured" : format.error(max_error),
  verified === "partitions" && html("small", {}, "only its partitions are verified"),
];

export function sidesCard(a, b) {
  const row = (label, value, kind) =>
    html(
      "tr",
      { class: kind },
      html("th", { scope: "row" }, label),
      [a, b].map((job) => html("td", { class: "name" }, value(job))),
    );
  const asked = (label, value) => row(label, value, value(a) !== value(b) && "differs");
  const options = Object.keys({ ...a.options, ...b.options }).filter((name) => !NOT_OF_THE_BUILD.has(name));
  const rows = [
    row("Model", (job) => [html("a", { href: `./#/jobs/${job.id}` }, jobName(job)), html("small", {}, about(job))]),
    asked("Target", (job) => job.target),
    asked("Hints", hints),
    asked("Samples", (job) => format.firstFew(job.sample_files) || "none"),
    options.map((name) => asked(html("code", {}, name), (job) => spelled(job.options[name] ?? "default"))),
    row("Built in", jobPrecision),
    row("Download", (job) => format.bytes(job.artifact.size)),
    row("Speed-up over ONNX Runtime", ownSpeed),
    row("Error against its original", ownError),
  ];
  return card(
    "Side by side",
    html("div", { class: "sides" }, table([[""], ["A"], ["B"]], html("tbody", {}, rows))),
    note("Bold rows were asked differently. Each speed-up is from its own compile; only the race times both together."),
  );
}
