// The form's choice of target: those that live workers serve, then the others that Kiln knows.

import { call } from "./api.js";
import { byId, html, replace } from "./dom.js";

const select = byId("target");

let served = null;

export async function loadTargets() {
  const [{ targets }, openapi] = await Promise.all([call("targets"), call("openapi.json")]);
  const parts = openapi.paths["/compile"].post.requestBody.content["multipart/form-data"].schema.properties;
  served = targets.map((target) => target.name);
  const others = parts.target.examples.filter((name) => !served.includes(name));
  const group = (label, names) =>
    names.length &&
    html(
      "optgroup",
      { label },
      names.map((name) => html("option", {}, name)),
    );
  const chosen = select.value;
  replace(select, group("A worker runs these", served), group("No worker runs these", others));
  chooseTarget(chosen || "cpu");
}

/** It may be a list of levels, which no group has. */
export function chooseTarget(name) {
  if (![...select.options].some((option) => option.value === name)) select.append(html("option", {}, name));
  select.value = name;
  warn();
}

function warn() {
  const isServed = select.value.split(",").some((level) => served?.includes(level));
  byId("target-note").hidden = !served?.length || isServed || !byId("verify").checked;
}

select.addEventListener("change", warn);
byId("options").addEventListener("shown", warn);
