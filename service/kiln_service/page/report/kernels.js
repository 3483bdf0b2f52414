// The kernels that take the most time, or where none was timed, do the most arithmetic.

import { html } from "../dom.js";
import * as format from "../format.js";
import { bar, capped, card, nameList, note, table } from "../widgets.js";

const SHOWN = 6;

export function kernelsCard({ partitions, fallback_nodes }) {
  const compiled = partitions.flatMap(callsWithOps);
  if (!compiled.length) return null;
  const isTimed = compiled.some((call) => call.milliseconds != null);
  const onRuntime = fallback_nodes.filter((node) => isTimed && node.milliseconds).map(asCall);
  const reached = compiled.filter((call) => (isTimed ? call.milliseconds != null : !call.idle));
  const calls = [...reached, ...onRuntime];
  const cost = (call) => (isTimed ? call.milliseconds : call.flops);
  const kernels = [...Map.groupBy(calls, (call) => call.kernel).values()]
    .map((same) => ({ ...same[0], nodes: nodesOf(same), calls: countOf(same), cost: format.sum(same, cost) }))
    .sort((a, b) => b.cost - a.cost);
  const total = format.sum(calls, cost) || 1;

  const row = (kernel) =>
    html(
      "tr",
      {},
      html(
        "td",
        { class: "name" },
        html("span", {}, kernel.ops.join(" + ") || kernel.family),
        html(
          "details",
          {},
          html("summary", {}, `${kernel.family} · ${format.plural(kernel.nodes.length, "node")}`),
          nameList(kernel.nodes, 20),
        ),
      ),
      html("td", { class: "number" }, kernel.isOnRuntime ? "–" : format.count(kernel.calls)),
      html("td", { class: "number" }, (isTimed ? format.milliseconds : format.flops)(kernel.cost)),
      html(
        "td",
        { class: "number" },
        format.percent(kernel.cost / total),
        bar(kernel.cost / total, "compiled"),
      ),
    );
  const columns = [
    ["Kernel"],
    ["Calls", "number"],
    [isTimed ? "Time" : "Work", "number"],
    ["Share", "number"],
  ];
  const body = html("tbody", {});
  const list = html("div", { class: "kernels" }, table(columns, body));
  const method = isTimed
    ? "Each kernel's calls in one run are added up, at the usual shape and in the branches that it takes."
    : "The kernels were not timed, so they are ranked by their arithmetic.";
  const scope =
    onRuntime.length
      ? " Shares include the nodes on ONNX Runtime, as timed in the original."
      : fallback_nodes.length > 0 && " Shares leave out the nodes on ONNX Runtime.";
  return card("Slowest kernels", capped(kernels, SHOWN, row, body, list), note(method, scope));
}

const nodesOf = (calls) => [...new Set(calls.flatMap((call) => call.nodes))];

const countOf = (calls) => format.sum(calls, (call) => call.count ?? 1);

/** Nodes on ONNX Runtime count as one kernel for each op type. */
const asCall = ({ name, op_type, milliseconds }) => ({
  kernel: `${op_type} on ONNX Runtime`,
  family: "ONNX Runtime",
  nodes: [name],
  ops: [op_type],
  isOnRuntime: true,
  milliseconds,
});

function callsWithOps({ nodes, calls = [] }) {
  const opOf = new Map(nodes.map((node) => [node.name, node.op_type]));
  const ops = (call) => [...new Set(call.nodes.map((name) => opOf.get(name)).filter(Boolean))];
  return calls.map((call) => ({ ...call, ops: ops(call) }));
}
