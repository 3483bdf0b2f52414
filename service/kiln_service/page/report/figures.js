// Speed-ups, errors and branches, in the same words on every card.

import { html } from "../dom.js";
import * as format from "../format.js";

const SPEEDS = {
  faster: { kind: "good" },
  slower: { kind: "poor", words: "slower" },
  within_noise: { words: "within noise" },
};

/** The class for a speed-up. The report's verdict alone decides, and an older report has none. */
export const speedKind = (verdict) => SPEEDS[verdict]?.kind;

/** Such as "0.98× to 1.04×, within noise". */
export function spread({ speedup_interval, verdict, pairs, busy_host }) {
  const interval = speedup_interval?.map(format.ratio).join(" to ") ?? (pairs === 1 && "from one pair of runs");
  return [interval, SPEEDS[verdict]?.words, busy_host && "on a busy host"].filter(Boolean).join(", ");
}

export const speedup = (timing) =>
  html(
    "span",
    { class: "speedup" },
    html("strong", { class: speedKind(timing.verdict) }, format.ratio(timing.speedup)),
    spread(timing) && [" ", html("small", {}, spread(timing))],
  );

const MARKS = {
  pass: ["✓ Passed", "good"],
  rounding: ["✓ Rounding noise", "good"],
  unproved: ["? Unproved", "poor"],
  fail: ["✗ Failed", "poor"],
};

export function mark({ verdict }) {
  const [words, kind] = MARKS[verdict];
  return html("span", { class: `mark ${kind}` }, words);
}

/** Labels are counted. */
const amount = (value) => (Number.isInteger(value) && value < 1e6 ? format.count(value) : format.error(value));

export const againstLimit = ({ error, allowed }) => `${amount(error)} where ${amount(allowed)} is allowed`;

/** The bodies that a check or a timing entered. Those that tell it from the others come first. */
export function branchOf({ bodies = [] }, every) {
  const isCommon = (body) => every.every((other) => other.skipped || other.bodies?.includes(body));
  const telling = bodies.toSorted((a, b) => isCommon(a) - isCommon(b));
  return bodies.length > 0 && html("small", { class: "branch" }, `in ${format.firstFew(telling, 2)}`);
}

/** Whether its partitions were compared with the model that Kiln quantised. */
export const isQuantised = ({ precision }) =>
  ["int8", "int4"].includes(precision?.name) && precision.nodes.length > 0;

const measure = (value, least, show, showLeast = String) =>
  value != null && show(value) + (least ? `, held to ${showLeast(least)}` : "");

/** Pairs of a measure's name and its value, which is false where there is none. */
export const agreement = (figures) => [
  ["Lowest cosine", measure(figures.cosine, figures.min_cosine, (value) => value.toFixed(5))],
  ["Top-1 agreement", measure(figures.top1_agreement, figures.min_top1_agreement, format.percent, format.percent)],
  ["Rank correlation", measure(figures.rank_correlation, figures.min_rank_correlation, (value) => value.toFixed(4))],
];
