// All that the report knows about the selected box.

import { html } from "../dom.js";
import * as format from "../format.js";
import { againstLimit, isQuantised, mark, speedup } from "../report/figures.js";
import { byReason, nodeLabel } from "../report/reasons.js";
import { capped, facts, muted, nameList } from "../widgets.js";
import { UNFOLD_STEP } from "./folding.js";
import { labelOf, partitionsIn, shareOf } from "./labels.js";

const part = (title, content) => [html("h4", {}, title), content];

const typed = (tensors, first = 1) =>
  nameList(tensors, first, (tensor) => [`${tensor.name} `, html("small", {}, format.tensorType(tensor))]);

const contents = (nodes) => [
  part("Ops", html("p", {}, format.opTypes(nodes, 20))),
  part(format.plural(nodes.length, "node"), nameList(nodes, 2, nodeLabel)),
];

function partitionDetails({ partition, body }, { report }) {
  const { nodes, calls = [], inputs, outputs, compiled_share, runs, max_error, margin, timing } = partition;
  const times = timing && [timing.original_ms, timing.compiled_ms].map(format.milliseconds).join(" → ");
  const made = format.sum(calls, (call) => (call.idle ? 0 : (call.count ?? 1)));
  const error = margin ? [mark(margin), " ", againstLimit(margin)] : max_error != null && format.error(max_error);
  return [
    facts([
      ["In", body],
      ["Runs", runs != null && runs !== 1 && (runs ? `${format.count(runs)} times` : "not on the usual inputs")],
      ["Speed-up", timing && speedup(timing)],
      [runs > 1 ? "Time of each run" : "Time", times],
      ["Arithmetic", compiled_share != null && format.percent(compiled_share)],
      ["Kernel calls", format.count(made)],
      [isQuantised(report) ? "Error against the quantised model" : "Error", error],
    ]),
    contents(nodes),
    inputs.length && part("Reads", typed(inputs)),
    part("Writes", typed(outputs)),
  ];
}

function regionDetails(box, { edges }) {
  const why = (nodes) =>
    html("li", {}, `${format.opTypes(nodes, 3)}: ${nodes[0].reason}`, nodes[0].remedy && ` ${nodes[0].remedy}`);
  const crossing = (title, end) => {
    const tensors = new Set(edges.filter((edge) => edge[end] === box).flatMap((edge) => edge.tensors));
    return tensors.size && part(title, nameList([...tensors], 3));
  };
  return [
    box.body && facts([["In", box.body]]),
    part("Why", capped(byReason(box.nodes), 3, why, html("ul", {}))),
    contents(box.nodes),
    crossing("Reads", "to"),
    crossing("Writes", "from"),
  ];
}

function foldDetails(fold, { reveal }) {
  const next = fold.rows.slice(0, UNFOLD_STEP);
  const unfold = html(
    "button",
    { type: "button", onclick: () => reveal(next, next[0][0]) },
    next.length < fold.rows.length
      ? `Unfold ${next.length} of ${format.count(fold.rows.length)} rows`
      : "Unfold",
  );
  const link = (box) => {
    const { title, figures } = labelOf(box);
    const row = fold.rows.findIndex((boxes) => boxes.includes(box));
    const onclick = () => reveal(fold.rows.slice(Math.max(row - 1, 0), row + 2), box);
    return html("li", {}, html("button", { type: "button", class: "quiet", onclick }, title), ` ${figures}`);
  };
  const partitions = partitionsIn(fold).sort((a, b) => shareOf([b]) - shareOf([a]));
  return [
    muted(labelOf(fold).line),
    html("p", {}, unfold),
    part("Ops", html("p", {}, format.opTypes(fold.nodes, 20))),
    part("Partitions, the largest first", capped(partitions, 6, link, html("ul", {}))),
  ];
}

const tensorDetails = ({ kind, tensors }) =>
  part(`Model ${kind}${tensors.length > 1 ? "s" : ""}`, typed(tensors, 12));

const DETAILS = {
  input: tensorDetails,
  output: tensorDetails,
  partition: partitionDetails,
  region: regionDetails,
  fold: foldDetails,
};

/** `graph` has the `report`, the picture's `edges`, and `reveal(rows, box)`, which unfolds rows and selects a box. */
export const detailsOf = (box, graph) => [html("h3", {}, labelOf(box).title), DETAILS[box.kind](box, graph)];
