// Nodes that stayed on ONNX Runtime or in fp32, grouped by why.

import { html } from "../dom.js";
import * as format from "../format.js";
import { capped, card, facts, nameList, note } from "../widgets.js";
import { agreement } from "./figures.js";

const PARTICULARS = /'[^']*'|"[^"]*"|\d+\.\d+x/g; // a tensor's name, or a partition's speed
const total = (nodes, field) => format.sum(nodes, (node) => node[field] ?? 0);
const more = (field, a, b) => total(b, field) - total(a, field);
const costliestFirst = (a, b) => more("milliseconds", a, b) || more("share", a, b) || b.length - a.length;

/** By root cause, the costliest group first. In a group, the roots come before the nodes that they strand. */
function byCause(nodes) {
  const named = new Map(nodes.map((node) => [node.name, node]));
  const kind = ({ code, reason, remedy }) => JSON.stringify([code, reason.replace(PARTICULARS, ""), remedy]);
  const rootsFirst = nodes.toSorted((a, b) => named.has(a.cause) - named.has(b.cause));
  const groups = Map.groupBy(rootsFirst, (node) => kind(named.get(node.cause) ?? node));
  return [...groups.values()].sort(costliestFirst);
}

/** In an older report, a node in a body has its owner's position. */
export const nodeLabel = ({ name, position, body }) => (position == null || body ? name : `#${position} ${name}`);

/** Nodes whose reasons have the very same words, the costliest first. */
export const byReason = (nodes) =>
  [...Map.groupBy(nodes, (node) => node.reason).values()].sort(costliestFirst);

const ownReason = (nodes) => html("li", {}, html("p", {}, nodes[0].reason), nameList(nodes, 4, nodeLabel));

function group(nodes) {
  const [{ code, remedy }] = nodes;
  const roots = nodes.filter((node) => !node.cause);
  const [stranded, time] = [nodes.filter((node) => node.cause), total(nodes, "milliseconds")];
  const cost = [
    time && `${format.milliseconds(time)} in the original.`,
    stranded.length && `With ${format.plural(stranded.length, "node")} left as a result:`,
  ].filter(Boolean);
  return html(
    "li",
    {},
    html("h3", {}, html("span", {}, format.opTypes(roots, 6)), html("code", { class: "code" }, code)),
    capped(byReason(roots), 3, ownReason, html("ul", { class: "own" })),
    remedy && html("p", {}, html("strong", {}, "To compile: "), remedy),
    cost.length > 0 && html("p", { class: "muted" }, cost.join(" ")),
    stranded.length > 0 && nameList(stranded, 2, nodeLabel),
  );
}

const groups = (nodes) => capped(byCause(nodes), 8, group, html("ul", { class: "reasons" }));

export function fallbackCard({ fallback_nodes }) {
  if (!fallback_nodes.length) return null;
  const key = "blocklist_nodes takes a node's name, or its position, which follows #. A node in a body has only a name.";
  return card("Left on ONNX Runtime", groups(fallback_nodes), note(key));
}

export function precisionCard({ precision }) {
  if (!precision) return null;
  const { name, calibration, low_precision_io, nodes, fp32_nodes, max_error, rtol, atol } = precision;
  return card(
    "Precision",
    facts([
      ["Format", name],
      ["Calibration", calibration],
      ["Inputs and outputs", low_precision_io && "float16"],
      ["Error against fp32", max_error != null && format.error(max_error)],
      ...agreement(precision),
      ["Tolerance", `rtol ${format.error(rtol)}, atol ${format.error(atol)}`],
      [`In ${name}`, nodes.length ? format.opTypes(nodes, 6) : "no node"],
      ["Kept in fp32", format.plural(fp32_nodes.length, "node")],
    ]),
    fp32_nodes.length && groups(fp32_nodes),
  );
}
