// The list of jobs, a page at a time. The address holds its filters and page, so they outlive a reload.

import { call } from "./api.js";
import { byId, html, update } from "./dom.js";
import * as format from "./format.js";
import { poll } from "./poll.js";
import { jobName, muted, stateBadge, table } from "./widgets.js";

const PAGE_SIZE = 15;
const REFRESH_MS = 2000;
const COLUMNS = [
  ["Model"],
  ["State"],
  ["Target", "optional"],
  ["Submitted", "optional"],
  ["Speed-up", "number"],
];

let cursors = []; // One for each page after the first, up to the one that is shown.
let nextCursor = null;
let view;
let watch = new AbortController();

export function showJobList(signal) {
  view = signal;
  const saved = new URLSearchParams(location.hash.split("?")[1]);
  byId("state-filter").value = saved.get("state") ?? "";
  byId("search").value = saved.get("search") ?? "";
  cursors = saved.getAll("after");
  restart();
}

const filters = () =>
  [
    ["state", byId("state-filter").value],
    ["search", byId("search").value.trim()],
  ].filter(([, value]) => value);

function restart() {
  watch.abort();
  watch = new AbortController();
  const signal = AbortSignal.any([view, watch.signal]);
  const query = new URLSearchParams([...filters(), ["limit", PAGE_SIZE], ["cursor", cursors.at(-1) ?? ""]]);
  nextCursor = null;
  const look = async () => {
    const page = await call(`jobs?${query}`);
    if (!signal.aborted) show(page);
  };
  poll(look, REFRESH_MS, signal);
}

function show({ jobs, next_cursor }) {
  nextCursor = next_cursor;
  update(byId("job-rows"), jobs.length ? table(COLUMNS, html("tbody", {}, jobs.map(row))) : empty());
  byId("pager").hidden = !nextCursor && !cursors.length;
  byId("newer").disabled = !cursors.length;
  byId("older").disabled = !nextCursor;
}

function empty() {
  if (filters().length || cursors.length) {
    return html("div", { class: "empty" }, muted(cursors.length ? "No older jobs." : "No job matches."));
  }
  return html(
    "div",
    { class: "empty" },
    html("h3", {}, "No jobs yet"),
    muted("Choose an ONNX file and press Compile, or send one from a terminal:"),
    html("pre", {}, `kiln compile model.onnx --server ${new URL(".", location).href.slice(0, -1)}`),
  );
}

function row(job) {
  const about = [job.model_id, job.owner, job.id.slice(0, 8)].filter(Boolean).join(" · ");
  const progress = job.state === "running" && html("small", {}, `${Math.round(100 * job.progress)}%`);
  return html(
    "tr",
    {},
    html(
      "td",
      { class: "name" },
      html("a", { href: `#/jobs/${job.id}` }, jobName(job)),
      html("small", {}, about),
    ),
    html("td", { class: "state" }, stateBadge(job.state), progress),
    html("td", { class: "optional" }, job.target),
    html(
      "td",
      { class: "optional" },
      html("time", { datetime: job.created_at }, format.moment(job.created_at)),
    ),
    html("td", { class: "number" }, job.summary?.speedup ? format.ratio(job.summary.speedup) : "–"),
  );
}

function turnTo(wanted) {
  cursors = wanted;
  const saved = new URLSearchParams([...filters(), ...cursors.map((cursor) => ["after", cursor])]);
  history.replaceState(null, "", `${location.hash.split("?")[0] || "#/"}${saved.size ? "?" : ""}${saved}`);
  restart();
}

byId("state-filter").addEventListener("change", () => turnTo([]));
byId("search").addEventListener("input", () => turnTo([]));
byId("newer").addEventListener("click", () => turnTo(cursors.slice(0, -1)));
byId("older").addEventListener("click", () => nextCursor && turnTo([...cursors, nextCursor]));
