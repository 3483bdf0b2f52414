// How to fetch the artifact and load it.

import { html } from "../dom.js";
import { currentKey } from "../key.js";
import { card, copyButton, muted } from "../widgets.js";

const snippet = (text) =>
  html("div", { class: "snippet" }, html("pre", { tabindex: "0" }, text), copyButton("Copy", text));

const SYSTEMS = { linux: ["Linux", "kernels.so"], windows: ["Windows", "kernels.dll"] };

/** Which library each system takes, and how that was checked. */
function systemList(systems, prefix) {
  const item = ({ os, verified, detail }) => {
    const [name, library] = SYSTEMS[os] ?? [os, ""];
    const outcome = `, which is ${verified ? "" : "not "}verified. ${detail}`;
    return html("li", {}, `${name} takes `, html("code", {}, prefix + library), outcome);
  };
  return html("ul", { "aria-label": "Systems" }, ...systems.map(item));
}

export function usageCard(job, report) {
  const header = currentKey() ? ' -H "Authorization: Bearer $KILN_API_KEY"' : "";
  const url = new URL(`jobs/${job.id}/artifact`, location);
  const folder = `kiln-${job.id.slice(0, 8)}`; // Its own, so that no other job's files are there.
  const prefix = report.name && report.name !== "model" ? `${report.name}.` : "";
  const path = (file) => JSON.stringify(`${folder}/${file}`);
  const levels = report.levels?.map(({ target }) => target).join(", ") || report.target;
  return card(
    "Use the artifact",
    snippet(`curl -f${header} -o ${folder}.zip "${url}"\nunzip ${folder}.zip -d ${folder}`),
    snippet(`import onnxruntime

options = onnxruntime.SessionOptions()
options.register_custom_ops_library(${path(`${prefix}kernels.so`)})
model = onnxruntime.InferenceSession(${path(`${prefix || "model."}onnx`)}, options)`),
    report.systems?.length > 1 && systemList(report.systems, prefix),
    muted(
      levels && `It is built for ${levels}. `,
      "The zip's SHA-256 is ",
      html("code", {}, job.artifact.sha256),
      ".",
    ),
  );
}
