// Each comparison with the original: its error in every output, or why it proved nothing.

import { html } from "../dom.js";
import * as format from "../format.js";
import { capped, card, nameList, note, table } from "../widgets.js";

const COLUMNS = [["Check"], ["Outputs, the worst first"], ["Error", "number"]];

export function checksCard({ checks }) {
  if (!checks.length) return null;
  const body = html("tbody", { class: "checks" });
  const skippedFirst = checks.toSorted((a, b) => !a.skipped - !b.skipped);
  return card(
    "Checks",
    capped(skippedFirst, 10, row, body, table(COLUMNS, body)),
    note("An error is a share of that output's largest value in the original."),
  );
}

function row({ label, dimensions, max_error, output_errors, skipped }) {
  const worstFirst = Object.entries(output_errors).sort((a, b) => Number(b[1]) - Number(a[1]));
  const outputs = nameList(worstFirst, 2, ([name, error]) => `${name}: ${format.error(error)}`);
  return html(
    "tr",
    {},
    html("td", { class: "name" }, label, html("small", {}, format.sizes(dimensions))),
    html("td", { class: "name" }, skipped ? `Skipped: ${skipped}.` : outputs),
    html("td", { class: "number" }, max_error == null ? "–" : format.error(max_error)),
  );
}
