// The list of jobs, a page at a time. The address holds its filters and page, so they outlive a reload.

import { call } from "./api.js";
import { byId, html, keepingFocus, update } from "./dom.js";
import * as format from "./format.js";
import { poll } from "./poll.js";
import { jobName, jobPrecision, muted, retryNumber, stateBadge, table } from "./widgets.js";

const PAGE_SIZE = 15;
const REFRESH_MS = 2000;
const COLUMNS = [
  ["Model", "name"],
  ["State"],
  ["Target", "target"],
  ["Precision"],
  ["Error", "number"],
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
  const rows = byId("job-rows");
  // New jobs move the rows down, which makes their links anew.
  const address = document.activeElement.href;
  const sameLink = () => [...rows.querySelectorAll("a")].find((link) => link.href === address);
  keepingFocus(
    byId("jobs"),
    () => sameLink() ?? byId("pager").querySelector(":not([hidden]) > :enabled") ?? byId("jobs-title"),
    () => {
      update(rows, jobs.length ? table(COLUMNS, html("tbody", {}, jobs.map(row))) : empty());
      byId("pager").hidden = !nextCursor && !cursors.length;
      byId("newer").disabled = !cursors.length;
      byId("older").disabled = !nextCursor;
    },
  );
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

const cell = (kind, value, note) => html("td", { class: kind }, value, note && html("small", {}, note));

function row(job) {
  const about = [job.model_id, job.owner, job.id.slice(0, 8)].filter(Boolean).map((text) => `${text} · `);
  const submitted = html("time", { datetime: job.created_at }, format.moment(job.created_at));
  const [level, ...others] = job.target.split(",");
  const wasChosen = job.options.precision === "auto" && jobPrecision(job) !== "auto";
  return html(
    "tr",
    {},
    cell("name", html("a", { href: `#/jobs/${job.id}` }, jobName(job)), [about, submitted]),
    cell("state", stateBadge(job.state), stateNote(job)),
    cell("target", level, others.length && `and ${others.length} more`),
    cell(null, jobPrecision(job), wasChosen && "by auto"),
    errorCell(job.summary ?? {}),
    speedCell(job.summary ?? {}),
  );
}

function stateNote(job) {
  const progress = job.state === "running" && `${Math.round(100 * job.progress)}%`;
  const retry = retryNumber(job);
  return [progress, retry && `attempt ${retry}`, job.error?.code].filter(Boolean).join(" · ");
}

/** A pass explains a large share of an output near zero. Older reports have no margin. */
function errorCell({ max_error, verified, margin }) {
  if (max_error == null) return cell("number", "–");
  const note = margin?.verdict ?? (verified === "partitions" && "partitions only");
  return cell("number", format.error(max_error), note);
}

const speedCell = ({ speedup, speedup_interval }) =>
  speedup == null
    ? cell("number", "–")
    : cell("number", format.ratio(speedup), format.isWithinNoise(speedup_interval) && "within noise");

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
