// One job: followed while it runs, then shown with its report.

import { call, callText } from "./api.js";
import { byId, html, keepingFocus, replace, say, update } from "./dom.js";
import * as format from "./format.js";
import { lendKey } from "./key.js";
import { poll } from "./poll.js";
import { progressCard } from "./progress.js";
import { reportSections } from "./report/sections.js";
import { summaryTiles } from "./report/summary.js";
import { copyButton, facts, jobName, jobPrecision, muted, stateBadge } from "./widgets.js";

const REFRESH_MS = 700;

const hasEnded = (job) => job.state !== "queued" && job.state !== "running";

export function showJob(id, signal) {
  const view = new JobView(id);
  replace(byId("job"), view.elements);
  const look = async () => {
    try {
      return await view.refresh(signal);
    } catch (error) {
      if (error.code !== "job_not_found") throw error;
      const heading = () => byId("job").querySelector("h1");
      if (!signal.aborted) keepingFocus(byId("job"), heading, () => replace(byId("job"), missing(id)));
      return true;
    }
  };
  poll(look, REFRESH_MS, signal);
}

class JobView {
  constructor(id) {
    this.path = `jobs/${id}`;
    this.title = html("h1", { tabindex: "-1" }, "Loading…");
    this.state = html("span", { role: "status" });
    this.facts = html("div", {});
    this.status = html("div", { class: "stack" });
    this.report = html("div", { class: "stack" });
    this.refusal = html("p", { class: "notice error", role: "alert", hidden: true });
    this.log = html("pre", { tabindex: "0", "aria-label": "Log" });
    this.logCard = html("details", { class: "card log", hidden: true }, html("summary", {}, "Log"), this.log);
    this.cancel = html("button", { type: "button", hidden: true, onclick: () => this.stop() }, "Cancel job");
    this.again = html("a", { class: "button", href: `#/again/${id}`, hidden: true }, "Compile again");
    this.compare = html(
      "a",
      { class: "button", href: `compare?a=${id}`, hidden: true },
      "Compare with another job",
    );
    this.download = html("a", {
      class: "button primary",
      href: `${this.path}/artifact`,
      download: true,
      hidden: true,
      onclick: (event) => this.save(event),
      onpointerdown: lendKey, // For "Save link as".
    });
    const link = copyButton("Copy link", new URL(`#/jobs/${id}`, location).href);
    const actions = html("div", { class: "actions" }, link, this.again, this.compare, this.cancel, this.download);
    const header = html(
      "header",
      {},
      html("div", { class: "title" }, this.title, this.state),
      actions,
      this.facts,
    );
    this.elements = [header, this.refusal, this.status, this.report, this.logCard];
  }

  /** Whether there is nothing left to wait for. */
  async refresh(signal) {
    const job = await call(this.path);
    if (signal.aborted) return true;
    this.show(job);
    this.showLog(job, await callText(`${this.path}/log`));
    if (job.state === "succeeded") await this.showReport(job);
    return hasEnded(job);
  }

  async showReport(job) {
    try {
      replace(this.report, reportSections(job, await call(`${this.path}/report`)));
    } catch (error) {
      if (error.code !== "result_lost") throw error;
      say(this.refusal, error.message);
    }
  }

  show(job) {
    document.title = `${jobName(job)} · ${job.state} · Kiln`;
    update(this.title, jobName(job));
    update(this.state, stateBadge(job.state));
    update(this.facts, jobFacts(job));
    update(this.status, status(job));
    this.again.hidden = !hasEnded(job);
    this.compare.hidden = job.state !== "succeeded";
    keepingFocus(this.cancel, this.again, () => (this.cancel.hidden = hasEnded(job)));
    say(this.download, job.artifact && `Download (${format.bytes(job.artifact.size)})`);
  }

  showLog(job, text) {
    const { log, logCard } = this;
    const wasAtEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 8;
    if (logCard.hidden) logCard.open = job.state !== "succeeded";
    logCard.hidden = !text;
    log.append(text.slice(log.textContent.length)); // A log only grows.
    if (wasAtEnd) log.scrollTop = log.scrollHeight;
  }

  /** A browser does not tell the page that a download failed, so its first byte is tried beforehand. */
  async save(event) {
    event.preventDefault();
    say(this.refusal, "");
    try {
      await callText(`${this.path}/artifact`, "GET", { Range: "bytes=0-0" });
      lendKey();
      html("a", { href: this.download.href, download: true }).click();
    } catch (error) {
      say(this.refusal, `The artifact cannot be downloaded. ${error.message}`);
    }
  }

  /** The button is not really disabled, since that would take the focus from it. */
  async stop() {
    if (this.cancel.ariaDisabled) return;
    say(this.refusal, "");
    Object.assign(this.cancel, { ariaDisabled: "true", textContent: "Cancelling…" });
    try {
      await call(`${this.path}/cancel`, "POST");
    } catch (error) {
      say(this.refusal, `The job was not cancelled. ${error.message}`);
      Object.assign(this.cancel, { ariaDisabled: null, textContent: "Cancel job" });
    }
  }
}

const asked = (values) =>
  format.firstFew(
    Object.entries(values)
      .filter(([, value]) => value !== undefined)
      .map(([name, value]) => `${name}=${typeof value === "string" ? value : JSON.stringify(value)}`),
  );

function jobFacts(job) {
  const ran = job.started_at && job.finished_at && format.secondsBetween(job.started_at, job.finished_at);
  return facts([
    ["Label", job.model_id],
    ["Target", job.target.replaceAll(",", ", ")],
    ["Precision", jobPrecision(job)],
    ["Hints", asked(job.shape_hints)],
    ["Options", asked({ ...job.options, model_id: undefined })],
    ["Data", format.firstFew(job.data_files)],
    ["Samples", format.firstFew(job.sample_files)],
    ["Owner", job.owner],
    ["Submitted", format.moment(job.created_at)],
    job.cached ? ["Result", "from the cache"] : ["Took", ran && format.duration(ran)],
    ["Attempts", job.attempts > 1 && String(job.attempts)],
    ["Worker", job.state !== "succeeded" && job.worker],
    ["Kept until", job.expires_at && format.moment(job.expires_at)],
    ["Job", html("code", {}, job.id)],
  ]);
}

function status(job) {
  return [
    !hasEnded(job) && progressCard(job),
    job.state === "cancelled" &&
      html("p", { class: "notice" }, "This job was cancelled, so it has no artifact."),
    job.error && notice("error", job.error),
    job.summary && summaryTiles(job.summary),
    job.warnings.map((warning) => notice("warning", warning)),
  ];
}

const notice = (kind, { code, message }) =>
  html("p", { class: `notice ${kind}` }, html("code", { class: "code" }, code), message);

const missing = (id) =>
  html(
    "section",
    { class: "card narrow" },
    html("h1", { tabindex: "-1" }, "No such job"),
    muted(
      "The job ",
      html("code", {}, id),
      " has expired, was deleted, belongs to another owner, or never was.",
    ),
    html("a", { class: "button", href: "#/" }, "See all jobs"),
  );
