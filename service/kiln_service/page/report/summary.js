// The figures that a pipeline gates on.

import { html } from "../dom.js";
import * as format from "../format.js";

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

function speedTile({ speedup, speedup_min, compiled_share, raced_cpu_only }) {
  if (speedup == null) return tile("Speed-up", "–", "not timed");
  const [usual, worst] = [speedup, speedup_min ?? speedup].map(format.ratio);
  const baseline = raced_cpu_only ? "over ONNX Runtime on the CPU only" : "over ONNX Runtime";
  const note = usual === worst ? baseline : `${baseline}; ${worst} at worst`;
  if (!compiled_share) return tile("Speed-up", usual, "nothing was compiled");
  if (format.isNearOne(speedup)) return tile("Speed-up", usual, `within noise, ${note}`);
  return tile("Speed-up", usual, note, speedup > 1 ? "good" : "poor");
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
    summary.max_error == null
      ? tile("Largest error", "–", "not measured")
      : tile("Largest error", format.error(summary.max_error), "of the output's largest value"),
    tile("Checked", ...CHECKS[summary.verified], summary.verified === "no" && "poor"),
  );
