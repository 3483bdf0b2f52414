// From a report to rows of boxes, in the order that they run. Every edge leads to a later row.
//
// A box has a `kind` and the names of the tensors that it `reads` and `writes`. An input or output box has
// `tensors`, a partition has `partition`, and both a partition and a region of ONNX Runtime have `nodes`.

const names = (tensors) => tensors.map((tensor) => tensor.name);

/** Boxes that would make a row wider than `widest` become one. */
export function rowsOf(report, widest) {
  const abreast = (groups) => (groups.length > widest ? [groups.flat()] : groups);
  const ends = (tensors, box) => abreast(tensors.map((tensor) => [tensor])).map(box);
  const rows = [ends(report.inputs, inputBox)];
  gaps(report).forEach((nodes, index) => {
    rows.push(abreast(connected(nodes)).map(regionBox));
    rows.push(report.partitions.slice(index, index + 1).map(partitionBox));
  });
  rows.push(ends(report.outputs, outputBox));
  return rows.filter((row) => row.length);
}

const inputBox = (tensors) => ({ kind: "input", tensors, reads: [], writes: names(tensors) });

const outputBox = (tensors) => ({ kind: "output", tensors, reads: names(tensors), writes: [] });

const partitionBox = (partition) => ({
  kind: "partition",
  partition,
  nodes: partition.nodes,
  reads: names(partition.inputs),
  writes: names(partition.outputs),
});

const regionBox = (nodes) => ({
  kind: "region",
  nodes,
  reads: nodes.flatMap((node) => node.inputs ?? []),
  writes: nodes.flatMap((node) => node.outputs ?? []),
});

/**
 * The nodes on ONNX Runtime before the first partition, and after each. A node goes in the earliest gap that
 * has its inputs. No path leaves a gap and returns to it, so joining its nodes makes no cycle.
 */
function gaps({ partitions, fallback_nodes }) {
  const readyAt = new Map(
    partitions.flatMap(({ outputs }, index) => outputs.map(({ name }) => [name, index + 1])),
  );
  const found = Array.from({ length: partitions.length + 1 }, () => []);
  for (const node of fallback_nodes) {
    const gap = (node.inputs ?? []).reduce((latest, name) => Math.max(latest, readyAt.get(name) ?? 0), 0);
    for (const name of node.outputs ?? []) readyAt.set(name, gap);
    found[gap].push(node);
  }
  return found;
}

/** The sets of nodes that tensors join, by union-find. */
function connected(nodes) {
  const parents = nodes.map((_, index) => index);
  const root = (index) => {
    while (parents[index] !== index) index = parents[index] = parents[parents[index]];
    return index;
  };
  const writers = new Map();
  nodes.forEach((node, index) => {
    for (const name of node.inputs ?? [])
      if (writers.has(name)) parents[root(index)] = root(writers.get(name));
    for (const name of node.outputs ?? []) writers.set(name, index);
  });
  return [...Map.groupBy(nodes, (_, index) => root(index)).values()];
}

/** One edge for each pair of boxes that tensors pass between. */
export function edgesOf(rows) {
  const boxes = rows.flat();
  const writers = new Map(boxes.flatMap((box) => box.writes.map((name) => [name, box])));
  return boxes.flatMap((to) =>
    [...Map.groupBy(new Set(to.reads), (name) => writers.get(name))]
      .filter(([from]) => from && from !== to)
      .map(([from, tensors]) => ({ from, to, tensors })),
  );
}
