// Nodes that stayed on ONNX Runtime or in fp32, grouped by why.

import { html } from "../dom.js";
import * as format from "../format.js";
import { capped, card, facts, nameList, note } from "../widgets.js";

const PARTICULARS = /'[^']*'|"[^"]*"|\d+\.\d+x/g; // a tensor's name, or a partition's speed
const total = (nodes, field) => format.sum(nodes, (node) => node[field] ?? 0);

/** By root cause, the costliest group first. In a group, the roots come before the nodes that they strand. */
export function byReason(nodes) {
  const named = new Map(nodes.map((node) => [node.name, node]));
  const kind = ({ code, reason, remedy }) => JSON.stringify([code, reason.replace(PARTICULARS, ""), remedy]);
  const rootsFirst = nodes.toSorted((a, b) => named.has(a.cause) - named.has(b.cause));
  const groups = Map.groupBy(rootsFirst, (node) => kind(named.get(node.cause) ?? node));
  const more = (field, a, b) => total(b, field) - total(a, field);
  return [...groups.values()].sort(
    (a, b) => more("milliseconds", a, b) || more("share", a, b) || b.length - a.length,
  );
}

export const nodeLabel = ({ name, position }) => (position == null ? name : `#${position} ${name}`);

function group(nodes) {
  const [{ code, reason, remedy }] = nodes;
  const roots = nodes.filter((node) => !node.cause);
  const [stranded, time] = [nodes.length - roots.length, total(nodes, "milliseconds")];
  const cost = [
    stranded && `With ${format.plural(stranded, "node")} left as a result.`,
    time && `${format.milliseconds(time)} in the original.`,
  ].filter(Boolean);
  return html(
    "li",
    {},
    html("h3", {}, html("span", {}, format.opTypes(roots, 6)), html("code", { class: "code" }, code)),
    html("p", {}, reason),
    cost.length > 0 && html("p", { class: "muted" }, cost.join(" ")),
    remedy && html("p", {}, html("strong", {}, "To compile: "), remedy),
    nameList(nodes, 4, nodeLabel),
  );
}

const groups = (nodes) => capped(byReason(nodes), 8, group, html("ul", { class: "reasons" }));

export function fallbackCard({ fallback_nodes }) {
  if (!fallback_nodes.length) return null;
  const key = "The number after # is the node's position, for blocklist_nodes.";
  return card("Left on ONNX Runtime", groups(fallback_nodes), note(key));
}

export function precisionCard({ precision }) {
  if (!precision) return null;
  const { name, calibration, low_precision_io, nodes, fp32_nodes, max_error, rtol, atol } = precision;
  const { cosine, top1_agreement, min_cosine } = precision;
  return card(
    "Precision",
    facts([
      ["Format", name],
      ["Calibration", calibration],
      ["Inputs and outputs", low_precision_io && "float16"],
      ["Error against fp32", max_error != null && format.error(max_error)],
      ["Lowest cosine", cosine != null && cosine.toFixed(5) + (min_cosine ? `, held to ${min_cosine}` : "")],
      ["Top-1 agreement", top1_agreement != null && format.percent(top1_agreement)],
      ["Tolerance", `rtol ${format.error(rtol)}, atol ${format.error(atol)}`],
      [`In ${name}`, nodes.length ? format.opTypes(nodes, 6) : "no node"],
      ["Kept in fp32", format.plural(fp32_nodes.length, "node")],
    ]),
    fp32_nodes.length && groups(fp32_nodes),
  );
}
