// A report's steps, by the graph or the body that they lie in.
//
// A scope has the name of its `body`, its `partitions`, its `nodes` on ONNX Runtime, and `bodiesOf` those nodes.
// Only a node with a partition somewhere inside it has bodies here. Any other is listed after the nodes in it.
// In a loop, `starts` are the tensors from which it takes its first state.

const ownerOf = (body) => body.slice(0, body.lastIndexOf("/"));

/** A partition lists the nodes inside its own loops first. */
const bodyOf = (partition) => partition.nodes.at(-1)?.body ?? null;

export function scopesOf({ partitions, fallback_nodes }) {
  const named = new Map(fallback_nodes.map((node) => [node.name, node]));
  const ownerNode = (body) => body && named.get(ownerOf(body));
  const opened = new Set();
  for (const partition of partitions) {
    let owner = ownerNode(bodyOf(partition));
    for (; owner && !opened.has(owner); owner = ownerNode(owner.body)) opened.add(owner);
  }

  const emptyScope = (body, starts) => ({ body, starts, partitions: [], nodes: [], bodiesOf: new Map() });
  const [root, scopes] = [emptyScope(null, []), new Map()];
  const scopeOf = (body) => {
    const owner = ownerNode(body);
    if (!owner) return root;
    const outer = scopeOf(owner.body);
    if (!opened.has(owner)) return outer;
    if (!scopes.has(body)) {
      scopes.set(body, emptyScope(body, owner.op_type === "If" ? outer.starts : (owner.inputs ?? [])));
      const bodies = [...(outer.bodiesOf.get(owner) ?? []), scopes.get(body)];
      outer.bodiesOf.set(owner, bodies.sort(thenBeforeElse));
    }
    return scopes.get(body);
  };
  for (const partition of partitions) scopeOf(bodyOf(partition)).partitions.push(partition);
  for (const node of fallback_nodes) scopeOf(node.body).nodes.push(node);
  return root;
}

const thenBeforeElse = (a, b) => b.body.localeCompare(a.body);

/** The tensors that a node reads, with those that its bodies do. */
export const readsOf = (node, scope) => [
  ...(node.inputs ?? []),
  ...(scope.bodiesOf.get(node) ?? []).flatMap((body) => [
    ...body.partitions.flatMap(({ inputs }) => inputs.map(({ name }) => name)),
    ...body.nodes.flatMap((inner) => readsOf(inner, body)),
  ]),
];
