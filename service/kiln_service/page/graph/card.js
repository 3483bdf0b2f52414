// The card with the partitioned graph: the picture, what is folded, and the selected box.

import { html, replace } from "../dom.js";
import * as format from "../format.js";
import { card, muted } from "../widgets.js";
import { detailsOf } from "./details.js";
import { firstShown, folded } from "./folding.js";
import { shareOf } from "./labels.js";
import { draw } from "./picture.js";
import { edgesOf, rowsOf } from "./rows.js";

const NARROWEST_BOX = 170;
const MOST_ABREAST = 3;

export function graphCard(report) {
  const { partitions, fallback_nodes } = report;
  if (!partitions.length && !fallback_nodes.length) return null;
  const compiled = format.sum(partitions, (partition) => partition.nodes.length);
  const key = (kind, text) => html("li", { class: kind }, text);
  const legend = html(
    "ul",
    { class: "legend" },
    key(
      "partition",
      `${format.plural(compiled, "node")} in ${format.plural(partitions.length, "partition")}`,
    ),
    key("region", `${format.plural(fallback_nodes.length, "node")} on ONNX Runtime`),
    partitions.length && key("", "Figures are the share of arithmetic and the speed-up"),
  );
  const isOld = fallback_nodes.some((node) => !node.outputs);
  const caveat = isOld && muted("This report does not say how the nodes on ONNX Runtime are connected.");
  return card("Partitioned graph", legend, caveat, new GraphView(report).element);
}

class GraphView {
  constructor(report) {
    this.report = report;
    this.frame = html("div", { class: "frame" });
    this.details = html("aside", { "aria-label": "Selected box", "aria-live": "polite" });
    this.element = html("div", { class: "graph" }, this.frame, this.details);
    // Drawing changes the frame's height, which must not happen while the observer reports.
    new ResizeObserver(() => requestAnimationFrame(() => this.resize())).observe(this.frame);
  }

  resize() {
    const width = this.frame.clientWidth;
    if (!width || width === this.width) return;
    this.width = width;
    const abreast = Math.min(Math.floor(width / NARROWEST_BOX) || 1, MOST_ABREAST);
    const hadFocus = this.frame.contains(document.activeElement);
    const wanted = abreast === this.abreast ? this.selected : this.regroup(abreast);
    const selected = this.redraw(wanted);
    if (hadFocus) selected.focus({ preventScroll: true });
  }

  /** Makes new boxes, and returns the one that holds what was selected. */
  regroup(abreast) {
    const contents = (box) => box?.nodes ?? box?.tensors ?? [];
    const [first] = contents(this.selected);
    this.abreast = abreast;
    this.rows = rowsOf(this.report, abreast);
    this.shown = firstShown(this.rows);
    const holdsIt = (box) => contents(box).includes(first);
    const row = this.rows.find((boxes) => boxes.some(holdsIt));
    if (row) this.shown.add(row);
    return row?.find(holdsIt);
  }

  /** If the wanted box is not in the picture, the largest partition is selected. */
  redraw(wanted) {
    const rows = folded(this.rows, this.shown);
    this.edges = edgesOf(rows);
    this.picture = draw(rows, this.edges, this.width, (box) => this.pick(box));
    replace(this.frame, this.picture.element);
    const boxes = rows.flat();
    const [largest] = boxes.filter((box) => box.partition).sort((a, b) => shareOf([b]) - shareOf([a]));
    const box = boxes.includes(wanted) ? wanted : (largest ?? boxes.find((other) => other.nodes));
    return this.select(box);
  }

  select(box) {
    if (box === this.selected) return this.picture.mark(box); // The details keep their focus.
    this.selected = box;
    const reveal = (rows, wanted) => {
      for (const row of rows) this.shown.add(row);
      this.redraw(wanted).focus();
    };
    replace(this.details, detailsOf(box, { report: this.report, edges: this.edges, reveal }));
    return this.picture.mark(box);
  }

  /** On a narrow screen the details lie below the picture, out of sight. */
  pick(box) {
    this.select(box);
    this.details.scrollIntoView({ block: "nearest" });
  }
}
