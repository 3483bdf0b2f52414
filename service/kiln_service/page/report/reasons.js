// Nodes that stayed on ONNX Runtime or in fp32, grouped by why.

import { html } from "../dom.js";
import * as format from "../format.js";
import { capped, card, facts, nameList, note } from "../widgets.js";

/** The largest group first. */
export function byReason(nodes) {
  const groups = Map.groupBy(nodes, (node) => JSON.stringify([node.code, node.reason, node.remedy]));
  return [...groups.values()].sort((a, b) => b.length - a.length);
}

export const nodeLabel = ({ name, position }) => (position == null ? name : `#${position} ${name}`);

function group(nodes) {
  const [{ code, reason, remedy }] = nodes;
  return html(
    "li",
    {},
    html("h3", {}, html("span", {}, format.opTypes(nodes, 6)), html("code", { class: "code" }, code)),
    html("p", {}, reason),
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
  return card(
    "Precision",
    facts([
      ["Format", name],
      ["Calibration", calibration],
      ["Inputs and outputs", low_precision_io && "float16"],
      ["Error against fp32", max_error != null && format.error(max_error)],
      ["Tolerance", `rtol ${format.error(rtol)}, atol ${format.error(atol)}`],
      [`In ${name}`, nodes.length ? format.opTypes(nodes, 6) : "no node"],
      ["Kept in fp32", format.plural(fp32_nodes.length, "node")],
    ]),
    fp32_nodes.length && groups(fp32_nodes),
  );
}
