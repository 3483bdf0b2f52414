// How to fetch the artifact and load it.

import { html } from "../dom.js";
import { currentKey } from "../key.js";
import { card, copyButton, muted } from "../widgets.js";

const snippet = (text) =>
  html("div", { class: "snippet" }, html("pre", { tabindex: "0" }, text), copyButton("Copy", text));

export function usageCard(job, report) {
  const header = currentKey() ? ' -H "Authorization: Bearer $KILN_API_KEY"' : "";
  const url = new URL(`jobs/${job.id}/artifact`, location);
  return card(
    "Use the artifact",
    snippet(`curl -f${header} -o artifact.zip "${url}"\nunzip artifact.zip -d out`),
    snippet(`import onnxruntime

options = onnxruntime.SessionOptions()
options.register_custom_ops_library("out/kernels.so")
model = onnxruntime.InferenceSession("out/model.onnx", options)`),
    muted(
      report.target && `It is built for ${report.target}. `,
      "The zip's SHA-256 is ",
      html("code", {}, job.artifact.sha256),
      ".",
    ),
  );
}
