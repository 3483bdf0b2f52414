// Choosing a job to compare, among those that have succeeded.

import { call } from "../api.js";
import { html, replace } from "../dom.js";
import * as format from "../format.js";
import { poll } from "../poll.js";
import { card, jobName, jobPrecision, muted, note, table } from "../widgets.js";

const MOST_JOBS = 30;
const RETRY_MS = 1000;
const COLUMNS = [["Model"], ["Precision"], ["Submitted", "optional"], ["Speed-up", "number"]];

export const about = (job) => [job.model_id, job.id.slice(0, 8)].filter(Boolean).join(" · ");

/** `first` is the job that has been chosen already, if any. */
export function picker(first) {
  const rows = html("div", {});
  const search = html("input", { id: "search", type: "search", maxlength: 200, oninput: () => restart() });
  let watch = new AbortController();

  function restart() {
    watch.abort();
    const { signal } = (watch = new AbortController());
    const query = new URLSearchParams({ state: "succeeded", limit: MOST_JOBS, search: search.value.trim() });
    const look = async () => {
      const page = await call(`jobs?${query}`);
      if (!signal.aborted) replace(rows, choices(page, first));
      return true;
    };
    poll(look, RETRY_MS, signal);
  }

  restart();
  return card(
    first ? "Choose the second job" : "Choose the first job",
    first && muted(`It will be measured against ${jobName(first)} (${about(first)}).`),
    html("div", { class: "field" }, html("label", { for: "search" }, "Search by model, label or id"), search),
    rows,
  );
}

function choices({ jobs, next_cursor }, first) {
  const others = jobs.filter((job) => job.id !== first?.id);
  if (!others.length) return muted("No other job that has succeeded matches.");
  const row = (job) =>
    html(
      "tr",
      {},
      html(
        "td",
        { class: "name" },
        html("a", { href: first ? `compare?a=${first.id}&b=${job.id}` : `compare?a=${job.id}` }, jobName(job)),
        html("small", {}, about(job)),
      ),
      html("td", {}, jobPrecision(job)),
      html("td", { class: "optional" }, format.moment(job.created_at)),
      html("td", { class: "number" }, job.summary.speedup ? format.ratio(job.summary.speedup) : "–"),
    );
  return [table(COLUMNS, html("tbody", {}, others.map(row))), next_cursor && note("Search to find older jobs.")];
}
