// What a job that has not ended is doing, and for how long it has been.

import { html } from "./dom.js";
import * as format from "./format.js";
import { muted, retryNumber } from "./widgets.js";

const STAGES = {
  start: "Fetching the model",
  load: "Loading the model",
  reference: "Running the original",
  quantize: "Quantising",
  partition: "Partitioning",
  build: "Building kernels",
  check: "Checking against the original",
  repair: "Finding the nodes at fault",
  tune: "Tuning",
  time: "Timing",
  waiting: "Waiting for its turn on the host",
  write: "Writing the artifact",
  store: "Storing the artifact",
};

const elapsed = (start, end) => format.duration(Math.max(format.secondsBetween(start, end), 0));

export function progressCard(job) {
  const isQueued = job.state === "queued";
  const title = isQueued ? "In the queue" : (STAGES[job.stage] ?? "Working");
  // A running job has both times by the service's clock.
  const figures = isQueued
    ? elapsed(job.created_at, Date.now())
    : `${Math.round(100 * job.progress)}% · ${elapsed(job.started_at, job.heartbeat_at)}`;
  const retry = retryNumber(job);
  return html(
    "section",
    { class: "card" },
    html("header", {}, html("h2", {}, title), figures),
    !isQueued && html("progress", { value: job.progress, "aria-label": "Progress" }),
    retry &&
      html(
        "p",
        { class: "notice warning" },
        `This job is being tried again, as attempt ${retry}: its last worker died or stopped answering.`,
      ),
    job.waiting_reason && muted(job.waiting_reason),
  );
}
