// Nodes that were compiled and failed, and what became of them.

import { html } from "../dom.js";
import * as format from "../format.js";
import { capped, card, muted, nameList } from "../widgets.js";
import { nodeLabel } from "./reasons.js";

export function repairsCard({ repairs = [] }) {
  if (!repairs.length) return null;
  return card("Repairs", capped(repairs, 4, entry, html("ul", { class: "reasons" })));
}

const entry = ({ nodes, code, reason, outcome, disabled_pass, reproducer }) =>
  html(
    "li",
    {},
    html("h3", {}, html("span", {}, format.opTypes(nodes, 6)), html("code", { class: "code" }, code)),
    html("p", {}, reason),
    muted(
      outcome === "plain_schedule"
        ? `Rebuilt without ${disabled_pass ?? "a pass"}.`
        : "Given back to ONNX Runtime.",
      reproducer && ` The artifact's folder ${reproducer} shows the fault.`,
    ),
    nameList(nodes, 4, nodeLabel),
  );
