// The whole model's latency, before and after, at each shape that was timed.

import { html } from "../dom.js";
import * as format from "../format.js";
import { bar, card, note } from "../widgets.js";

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
    note(host && `${host.join(", ")}. `, method),
  );
}

function comparison({ label, dimensions, original_ms, compiled_ms, speedup }) {
  const sizes = Object.entries(dimensions).map(([name, size]) => `${name}=${size}`);
  const title = /^(usual|smallest|largest)$/.test(label) ? `At the ${label} shape` : label;
  const longest = Math.max(original_ms, compiled_ms);
  const row = (name, ms, kind) => [
    html("span", {}, name),
    bar(ms / longest, kind),
    html("span", { class: "number" }, format.milliseconds(ms)),
  ];
  return html(
    "div",
    { class: "timing" },
    html("h3", {}, html("span", {}, title, html("small", {}, sizes.join(", "))), format.ratio(speedup)),
    html("div", {}, row("Before", original_ms, "ort"), row("After", compiled_ms, "compiled")),
  );
}
