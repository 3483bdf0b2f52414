// Two jobs side by side: ?a=ID&b=ID. Until the address names both, it offers jobs to choose from.

import { call } from "../api.js";
import { byId, html, replace } from "../dom.js";
import { poll } from "../poll.js";
import { muted } from "../widgets.js";
import { picker } from "./picker.js";
import { raceSection } from "./race.js";
import { sidesCard } from "./sides.js";

const RETRY_MS = 1000;

const query = new URLSearchParams(location.search);
const ids = ["a", "b"].map((side) => query.get(side)?.trim().toLowerCase()).filter(Boolean);

const link = (text, ...jobs) =>
  html("a", { class: "button", href: `compare?${new URLSearchParams(jobs.map((job, n) => ["ab"[n], job.id]))}` }, text);

const heading = (text, ...actions) =>
  html("header", {}, html("h1", {}, text), html("div", { class: "actions" }, actions));

const refusal = (title, ...words) =>
  html(
    "section",
    { class: "card narrow" },
    html("h1", {}, title),
    muted(words),
    html("a", { class: "button", href: "./" }, "See all jobs"),
  );

/** Null for one that does not exist. */
async function findJob(id) {
  try {
    return /^[0-9a-f]{32}$/.test(id) ? await call(`jobs/${id}`) : null;
  } catch (error) {
    if (error.code !== "job_not_found") throw error;
    return null;
  }
}

function view(jobs) {
  if (jobs.includes(null)) {
    const id = html("code", {}, ids[jobs.indexOf(null)]);
    return refusal("No such job", "The job ", id, " has expired, was deleted, belongs to another owner, or never was.");
  }
  const unfinished = jobs.find((job) => job.state !== "succeeded");
  if (unfinished) {
    const name = html("a", { href: `./#/jobs/${unfinished.id}` }, unfinished.id);
    return refusal("Nothing to compare", "The job ", name, ` has no artifact: its state is ${unfinished.state}.`);
  }
  const [a, b] = jobs;
  if (!b) return [heading("Compare two jobs"), picker(a)];
  return [
    heading("Compare two jobs", link("Swap", b, a), link("Choose another", a)),
    sidesCard(a, b),
    raceSection(a, b),
  ];
}

async function look() {
  replace(byId("compare"), view(await Promise.all(ids.map(findJob))));
  return true;
}

poll(look, RETRY_MS, new AbortController().signal);
