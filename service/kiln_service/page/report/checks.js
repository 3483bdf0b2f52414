// Each comparison of the whole model: every output's error against what was allowed, or why it proved nothing.

import { html } from "../dom.js";
import * as format from "../format.js";
import { capped, card, nameList, note, table } from "../widgets.js";
import { againstLimit, branchOf, isQuantised, mark } from "./figures.js";

const COLUMNS = [["Check"], ["Outputs, the worst first"], ["Of the peak", "number"]];
const HEADINGS = {
  original: "Against the original",
  quantised: "Against the quantised model on ONNX Runtime, which tests only the kernels",
};

export function checksCard(report) {
  if (!report.checks.length) return null;
  const olderRival = isQuantised(report) ? "quantised" : "original";
  const byRival = Map.groupBy(report.checks, (check) => check.against ?? olderRival);
  const section = ([rival, checks]) => {
    const body = html("tbody", {});
    const skippedFirst = checks.toSorted((a, b) => !a.skipped - !b.skipped);
    const list = html("div", { class: "checks" }, table(COLUMNS, body));
    return [html("h3", {}, HEADINGS[rival]), capped(skippedFirst, 10, (each) => row(each, checks), body, list)];
  };
  return card(
    "Checks",
    [...byRival].map(section),
    note(
      report.checks.some(({ margins }) => margins?.length) &&
        "Each output shows the value that came nearest to its limit. ",
      "The last column is the largest error as a share of its output's peak, which says little of an output near zero.",
    ),
  );
}

function row(check, every) {
  const { label, dimensions, max_error, margins = [], skipped } = check;
  const name = html("td", { class: "name" }, label, html("small", {}, format.sizes(dimensions)), branchOf(check, every));
  if (skipped) return html("tr", {}, name, html("td", { class: "name outputs", colspan: 2 }, `Skipped: ${skipped}.`));
  return html(
    "tr",
    {},
    name,
    html("td", { class: "name outputs" }, outputs(check)),
    html(
      "td",
      { class: "number" },
      margins.length > 0 && mark(margins[0]),
      max_error == null ? "–" : format.error(max_error),
    ),
  );
}

function outputs({ margins = [], output_errors }) {
  if (margins.length) return nameList(margins, 2, (margin) => `${margin.output}: ${againstLimit(margin)}`);
  const worstFirst = Object.entries(output_errors).sort((a, b) => Number(b[1]) - Number(a[1]));
  return nameList(worstFirst, 2, ([name, error]) => `${name}: ${format.error(error)}`);
}
