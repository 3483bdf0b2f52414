// The precisions that "auto" tried: each one's speed, size and accuracy, and why it lost.

import { html } from "../dom.js";
import * as format from "../format.js";
import { card, facts } from "../widgets.js";
import { agreement, speedup } from "./figures.js";

export function candidatesCard({ candidates = [] }) {
  if (!candidates.length) return null;
  return card("Candidates", html("ul", { class: "reasons" }, candidates.map(entry)));
}

function entry(candidate) {
  const { precision, chosen, code, reason, timing, size_bytes, max_error } = candidate;
  const outcome = chosen ? html("span", { class: "good" }, "✓ Chosen") : html("code", { class: "code" }, code);
  return html(
    "li",
    {},
    html("h3", {}, html("span", {}, precision), outcome),
    facts([
      ["Speed-up", timing && speedup(timing)],
      ["Time", timing && format.milliseconds(timing.compiled_ms)],
      ["Size", size_bytes != null && format.bytes(size_bytes)],
      ["Error, of the peak", max_error != null && format.error(max_error)],
      ...agreement(candidate),
    ]),
    reason && html("p", {}, reason),
  );
}
