// What a box says about itself: a title, a line below it, and figures at its right.

import * as format from "../format.js";

export const partitionsIn = (fold) => fold.boxes.filter((box) => box.partition);

export const shareOf = (boxes) => format.sum(boxes, (box) => box.partition.compiled_share);

function contents({ nodes, body, partition }) {
  const trips = partition?.runs > 1 ? ` ×${format.count(partition.runs)}` : "";
  const where = body ? `${body.slice(body.lastIndexOf("/") + 1)}${trips} · ` : "";
  return `${where}${format.plural(nodes.length, "node")}: ${format.opTypes(nodes, 4)}`;
}

function tensorLabel({ kind, tensors }) {
  if (tensors.length === 1) return { title: tensors[0].name, line: format.tensorType(tensors[0]) };
  return {
    title: format.plural(tensors.length, kind),
    line: tensors.map((tensor) => tensor.name).join(", "),
  };
}

function partitionLabel(box) {
  const { name, compiled_share, timing } = box.partition;
  const figures = [
    compiled_share != null && format.percent(compiled_share),
    timing && format.ratio(timing.speedup),
  ];
  return { title: name, line: contents(box), figures: figures.filter(Boolean).join(" · ") };
}

function foldLabel(fold) {
  const partitions = partitionsIn(fold);
  const inRegions = format.sum(fold.boxes, (box) => (box.partition ? 0 : box.nodes.length));
  return {
    title: `⋯ ${format.plural(partitions.length, "more partition")}`,
    line: `${format.plural(fold.nodes.length, "node")}, ${format.count(inRegions)} of them on ONNX Runtime`,
    figures: format.percent(shareOf(partitions)),
  };
}

const LABELS = {
  input: tensorLabel,
  output: tensorLabel,
  partition: partitionLabel,
  region: (box) => ({ title: "ONNX Runtime", line: contents(box) }),
  fold: foldLabel,
};

export const labelOf = (box) => ({ figures: "", ...LABELS[box.kind](box) });
