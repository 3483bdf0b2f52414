// The figures that a pipeline gates on.

import { html } from "../dom.js";
import * as format from "../format.js";
import { againstLimit, mark, speedKind, spread } from "./figures.js";

const CHECKS = {
  model: ["Whole model", "compared with the original"],
  partitions: ["Partitions only", "the model amplifies rounding"],
  no: ["Not checked", "check it on the target before use"],
};

const tile = (label, value, note, kind) =>
  html(
    "div",
    { class: "card" },
    html("dt", {}, label),
    html("dd", { class: kind }, value),
    html("dd", { class: "muted" }, note),
  );

function speedTile({ speedup, speedup_interval, speedup_verdict, speedup_min, compiled_share, raced_cpu_only }) {
  if (speedup == null) return tile("Speed-up", "–", "not timed");
  const [usual, worst] = [speedup, speedup_min ?? speedup].map(format.ratio);
  if (!compiled_share && !speedup_interval) return tile("Speed-up", usual, "nothing was compiled");
  const note = [
    spread({ speedup_interval, verdict: speedup_verdict }),
    raced_cpu_only ? "over ONNX Runtime on the CPU only" : "over ONNX Runtime",
    usual !== worst && `${worst} at worst`,
  ];
  return tile("Speed-up", usual, note.filter(Boolean).join("; "), speedKind(speedup_verdict));
}

function errorTile({ verified, precision, max_error, margin }) {
  if (max_error == null) return tile("Error", "–", "not measured");
  const share = `${format.error(max_error)} of an output's peak`;
  if (margin?.verdict === "pass") {
    const isNarrow = precision !== "fp32"; // There the limit is wide, and the share is what people weigh.
    return tile("Error", mark(margin), againstLimit(margin) + (isNarrow ? `; at most ${share}` : ""));
  }
  if (margin) return tile("Error", mark(margin), `the whole model is off by ${share}`);
  // An earlier release gave the error of whatever it had verified.
  const where = verified === "partitions" ? ", in the partitions only" : "";
  return tile("Largest error", format.error(max_error), `of an output's peak${where}`);
}

function checkedTile({ verified, precision, partitions_margin }) {
  const [what, how] = CHECKS[verified];
  const note = [
    precision && precision !== "fp32" && `in ${precision}`,
    how,
    partitions_margin && `their error is ${againstLimit(partitions_margin)}`,
  ];
  return tile("Checked", what, note.filter(Boolean).join("; "), verified === "no" && "poor");
}

function compiledTile({ compiled_share, compiled_share_known = true, time_share }) {
  const time = time_share == null ? null : format.percent(time_share);
  if (!compiled_share_known) {
    return time
      ? tile("Compiled", time, "of ONNX Runtime's time")
      : tile("Compiled", "–", "the rest cannot be counted");
  }
  const isPartial = time && compiled_share > 0 && compiled_share < 1;
  const note = isPartial ? `of the arithmetic; ${time} of the time` : "of the model's arithmetic";
  return tile("Compiled", format.percent(compiled_share), note);
}

export const summaryTiles = (summary) =>
  html(
    "dl",
    { class: "tiles", "aria-label": "Summary" },
    speedTile(summary),
    compiledTile(summary),
    errorTile(summary),
    checkedTile(summary),
  );
