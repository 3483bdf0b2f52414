// Small pieces that several views share.

import { count } from "./format.js";
import { html, keepingFocus } from "./dom.js";

export const card = (title, ...children) =>
  html("section", { class: "card", "aria-label": title }, html("h2", {}, title), children);

export const muted = (...children) => html("p", { class: "muted" }, children);

export const note = (...children) => html("p", { class: "muted note" }, children);

export const stateBadge = (state) => html("span", { class: `badge ${state}` }, state);

export const jobName = (job) => job.model_name ?? job.id;

/** The precision that was built, or else the one that was asked for. */
export const jobPrecision = (job) => job.summary?.precision ?? job.options.precision ?? "fp32";

/** The number of the attempt that runs or is waited for, if the job is being tried again. */
export function retryNumber({ state, attempts }) {
  const number = { queued: attempts + 1, running: attempts }[state];
  return number > 1 ? number : null;
}

/** A bar whose length is a share of the room that it has. */
export function bar(share, kind) {
  const filled = html("span", { class: kind });
  filled.style.width = `${100 * share}%`;
  return html("span", { class: "bar", "aria-hidden": "true" }, filled);
}

/** Pairs of a term and its value. Those without a value are left out. */
export const facts = (pairs) =>
  html(
    "dl",
    { class: "facts" },
    pairs
      .filter(([, value]) => value)
      .map(([term, value]) => html("div", {}, html("dt", {}, term), html("dd", {}, value))),
  );

/** `element`, with the first items in `parent` and a button for more, so that thousands cost nothing. */
export function capped(items, first, render, parent, element = parent) {
  const more = html("button", { type: "button", class: "quiet more", onclick: () => extend(100) });
  const extend = (number) => {
    const shown = parent.childElementCount;
    parent.append(...items.slice(shown, shown + number).map(render));
    const left = items.length - parent.childElementCount;
    more.textContent = left > 100 ? `Show 100 more of ${count(left)}` : `Show ${left} more`;
    keepingFocus(more, parent.children[shown], () => (more.hidden = !left));
  };
  extend(items.length === first + 1 ? first + 1 : first); // The button would take the last one's room.
  return html("div", {}, element, more);
}

export const nameList = (items, first, label = (name) => name) =>
  capped(items, first, (item) => html("li", {}, label(item)), html("ul", { class: "names" }));

/** `columns` are pairs of a heading and its class. */
export function table(columns, body) {
  const headings = columns.map(([text, kind]) => html("th", { scope: "col", class: kind }, text));
  return html("table", {}, html("thead", {}, html("tr", {}, headings)), body);
}

/** Text to paste elsewhere. Browsers offer the clipboard only on localhost and over TLS. */
export function copyButton(label, text) {
  const button = html("button", { type: "button", hidden: !navigator.clipboard }, label);
  button.addEventListener("click", async () => {
    await navigator.clipboard.writeText(text);
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = label), 1500);
  });
  return button;
}
