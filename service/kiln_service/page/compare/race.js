// Having a worker compare the two artifacts, and following that to its result.

import { call } from "../api.js";
import { html, replace, update } from "../dom.js";
import * as format from "../format.js";
import { poll } from "../poll.js";
import { card, muted } from "../widgets.js";
import { notice, resultCards } from "./result.js";

const REFRESH_MS = 700;
const PASSING = new Set([undefined, "unreachable", "unavailable"]); // The first is a proxy's error.

export function raceSection(a, b) {
  const status = html("div", { class: "stack", role: "status" });
  const result = html("div", { class: "stack" });
  const again = html("button", { type: "button", hidden: true, onclick: () => follow(true) }, "Race again");
  const when = html("span", { class: "muted" });

  function end({ error, result: found, finished_at }) {
    replace(status, error && notice("error", error));
    replace(result, found && resultCards(found));
    replace(when, found && `Raced ${format.moment(finished_at)}`);
    again.hidden = false;
    again.removeAttribute("aria-disabled");
    return true;
  }

  function follow(anew) {
    if (again.hasAttribute("aria-disabled")) return;
    again.setAttribute("aria-disabled", "true"); // Unlike `disabled`, this keeps the keyboard's focus.
    let id;
    const look = async () => {
      let job;
      try {
        job = await (id ? call(`comparisons/${id}`) : call(`comparisons?a=${a.id}&b=${b.id}&again=${anew}`, "POST"));
      } catch (error) {
        if (PASSING.has(error.code)) throw error;
        return end({ error });
      }
      id = job.id;
      if (job.finished_at) return end(job);
      replace(result);
      replace(when);
      update(status, progress(job));
      return false;
    };
    poll(look, REFRESH_MS, new AbortController().signal);
  }

  follow(false);
  return [status, result, html("div", { class: "again" }, again, when)];
}

const progress = ({ state, waiting_reason }) =>
  card(
    state === "queued" ? "The race is in the queue" : "Racing",
    muted(waiting_reason ?? "A worker runs both artifacts on the same inputs."),
  );
