// From a report to rows of boxes, in the order that they run. Every edge leads to a later row.
//
// A box has a `kind` and the names of the tensors that it `reads` and `writes`. An input or output box has
// `tensors`, a partition has `partition`, and both a partition and a region of ONNX Runtime have `nodes`.
// Those two name the `body` that they lie in. Beside another branch, a box has a `column`: which, of how many.

import { readsOf, scopesOf } from "./scopes.js";

const names = (tensors) => tensors.map((tensor) => tensor.name);

/** Boxes that would make a row wider than `widest` become one. */
const abreast = (groups, widest) => (groups.length > widest ? [groups.flat()] : groups);

export function rowsOf(report, widest) {
  const ends = (tensors, box) =>
    abreast(
      tensors.map((tensor) => [tensor]),
      widest,
    ).map(box);
  const rows = [ends(report.inputs, inputBox), ...rowsIn(scopesOf(report), widest), ends(report.outputs, outputBox)];
  connectLoopStates(rows.flat());
  return rows.filter((row) => row.length);
}

/** No box writes a loop's state, so those that read it are joined to what the loop starts from. */
function connectLoopStates(boxes) {
  const written = new Set();
  for (const box of boxes) {
    for (const name of box.writes) written.add(name);
    if (box.starts && box.reads.some((name) => !written.has(name)))
      box.reads.push(...box.starts.filter((name) => written.has(name)));
  }
}

function rowsIn(scope, widest) {
  const regions = (nodes) => abreast(connected(nodes), widest).map((joined) => regionBox(joined, scope));
  const rows = gaps(scope).flatMap((gap, index) => [
    ...stages(gap, scope).flatMap((nodes) => [
      ...nodes.flatMap((node) => sideBySide(scope.bodiesOf.get(node) ?? [], widest)),
      regions(nodes),
    ]),
    scope.partitions.slice(index, index + 1).map((partition) => partitionBox(partition, scope)),
  ]);
  return rows.filter((row) => row.length);
}

/** The bodies of one node, each in a column of its own where there is room. */
function sideBySide(bodies, widest) {
  if (bodies.length < 2 || bodies.length > widest) return bodies.flatMap((body) => rowsIn(body, widest));
  const columns = bodies.map((body, nth) =>
    rowsIn(body, 1).map(([box]) => ({ ...box, column: [nth, bodies.length] })),
  );
  const height = Math.max(...columns.map((boxes) => boxes.length));
  return Array.from({ length: height }, (_, index) => columns.map((boxes) => boxes[index]).filter(Boolean));
}

const inputBox = (tensors) => ({ kind: "input", tensors, reads: [], writes: names(tensors) });

const outputBox = (tensors) => ({ kind: "output", tensors, reads: names(tensors), writes: [] });

const partitionBox = (partition, { body, starts }) => ({
  kind: "partition",
  body,
  starts,
  partition,
  nodes: partition.nodes,
  reads: names(partition.inputs),
  writes: names(partition.outputs),
});

const regionBox = (nodes, { body, starts }) => ({
  kind: "region",
  body,
  starts,
  nodes,
  reads: nodes.flatMap((node) => node.inputs ?? []),
  writes: nodes.flatMap((node) => node.outputs ?? []),
});

/**
 * The nodes on ONNX Runtime before the first partition, and after each. A node goes in the earliest gap that
 * has its inputs. No path leaves a gap and returns to it, so joining its nodes makes no cycle.
 */
function gaps(scope) {
  const { partitions, nodes } = scope;
  const readyAt = new Map(
    partitions.flatMap(({ outputs }, index) => outputs.map(({ name }) => [name, index + 1])),
  );
  const found = Array.from({ length: partitions.length + 1 }, () => []);
  for (const node of nodes) {
    const gap = latest(readsOf(node, scope), readyAt);
    for (const name of node.outputs ?? []) readyAt.set(name, gap);
    found[gap].push(node);
  }
  return found;
}

/** A gap's nodes in turns. One whose bodies are drawn starts a new turn, so that they fit in above it. */
function stages(nodes, scope) {
  const [readyAt, found] = [new Map(), []];
  for (const node of nodes) {
    const stage = latest(readsOf(node, scope), readyAt) + scope.bodiesOf.has(node);
    for (const name of node.outputs ?? []) readyAt.set(name, stage);
    (found[stage] ??= []).push(node);
  }
  return found;
}

const latest = (tensors, readyAt) => tensors.reduce((last, name) => Math.max(last, readyAt.get(name) ?? 0), 0);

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
