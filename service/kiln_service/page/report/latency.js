// The whole model's latency, before and after, at each shape that was timed.

import { html } from "../dom.js";
import * as format from "../format.js";
import { bar, card, note } from "../widgets.js";

const TITLES = {
  usual: "At the usual shape",
  smallest: "At the smallest shape timed",
  largest: "At the largest shape timed",
};
const BELOW_THE_HINTS = " The largest shape stops where a run gets costly, which can be far below the hints' maximum.";

export function latencyCard({ timings, environment, target }) {
  if (!timings.length) return null;
  const host = environment && [
    environment.processor,
    ...(environment.gpu ? [environment.gpu] : []),
    target,
    format.plural(environment.threads, "thread"),
    `ONNX Runtime ${environment.onnxruntime_version}${environment.gpu ? ` with its ${timings[0].provider}` : ""}`,
  ];
  const method = "Times are medians; a speed-up is the median ratio of paired runs.";
  return card(
    "Latency",
    html("div", { class: "timings" }, timings.map(comparison)),
    note(host && `${host.join(", ")}. `, method, timings.some(({ label }) => label === "largest") && BELOW_THE_HINTS),
  );
}

function comparison({ label, dimensions, original_ms, compiled_ms, speedup }) {
  const barsDisagree = speedup > 1 !== original_ms > compiled_ms;
  const verdict = format.ratio(speedup) + (format.isNearOne(speedup) || barsDisagree ? ", within noise" : "");
  const longest = Math.max(original_ms, compiled_ms);
  const row = (name, ms, kind) => [
    html("span", {}, name),
    bar(ms / longest, kind),
    html("span", { class: "number" }, format.milliseconds(ms)),
  ];
  return html(
    "div",
    { class: "timing" },
    html("h3", {}, html("span", {}, TITLES[label] ?? label, html("small", {}, format.sizes(dimensions))), verdict),
    html("div", {}, row("Before", original_ms, "ort"), row("After", compiled_ms, "compiled")),
  );
}
