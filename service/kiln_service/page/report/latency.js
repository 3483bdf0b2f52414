// The whole model's latency, before and after, at each shape that was timed, and a decoder's tokens a second.

import { html } from "../dom.js";
import * as format from "../format.js";
import { bar, card, note } from "../widgets.js";
import { branchOf, speedup } from "./figures.js";

const TITLES = {
  usual: "At the usual shape",
  smallest: "At the smallest shape timed",
  largest: "At the largest shape timed",
};
const PHASES = { prefill: "Prefill", decode: "Decode" };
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
  const interval = timings.some((timing) => timing.speedup_interval) ? ", with its 95% confidence interval" : "";
  const method = `Times are medians; a speed-up is the median ratio of paired runs${interval}.`;
  return card(
    "Latency",
    html("div", { class: "timings" }, timings.map((timing) => latency(timing, timings))),
    note(host && `${host.join(", ")}. `, method, timings.some(({ label }) => label === "largest") && BELOW_THE_HINTS),
  );
}

function latency(timing, every) {
  const { label, dimensions, original_ms, compiled_ms } = timing;
  const title = [TITLES[label] ?? label, html("small", {}, format.sizes(dimensions)), branchOf(timing, every)];
  return comparison(title, timing, original_ms, compiled_ms, format.milliseconds);
}

export function throughputCard({ throughput = [] }) {
  if (!throughput.length) return null;
  const phase = (each) => {
    const call = `${format.plural(each.tokens, "token")}, at length ${format.count(each.length)}`;
    const title = [PHASES[each.phase], html("small", {}, call)];
    const rate = (value) => format.count(value < 100 ? Number(value.toPrecision(3)) : Math.round(value));
    return comparison(title, each, each.original_tokens_per_second, each.compiled_tokens_per_second, rate);
  };
  return card("Tokens a second", html("div", { class: "timings" }, throughput.map(phase)));
}

function comparison(title, timing, before, after, show) {
  const row = (name, value, kind) => [
    html("span", {}, name),
    bar(value / Math.max(before, after), kind),
    html("span", { class: "number" }, show(value)),
  ];
  return html(
    "div",
    { class: "timing" },
    html("h3", {}, html("span", {}, title), speedup(timing)),
    html("div", {}, row("Before", before, "ort"), row("After", after, "compiled")),
  );
}
