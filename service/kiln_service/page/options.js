// The form's options: the common ones have fields, and any can be given as JSON.

import { ApiError } from "./api.js";
import { byId } from "./dom.js";

const EXAMPLE = 'Write an object such as {"max_batch_size": 32}.';
const DEFAULTS = { precision: "fp32", keep: "faster" }; // what the empty choice of each list stands for
const QUOTED_OR_TRAILING_COMMA = /"(?:[^"\\]|\\.)*"|[“-„]([^“-„]*)[“-„]|['‘-‚]([^'‘-‚]*)['‘-‚]|,(?=\s*([\]}]|$))/g;

export const optionFields = [...document.querySelectorAll("[data-option]")];

const isTick = (field) => field.type === "checkbox";
const valueOf = (field) => (isTick(field) ? field.checked : field.value.trim());
const isAtDefault = (field) => valueOf(field) === (isTick(field) ? field.defaultChecked : "");
const asText = (value) => [value].flat().join(", ");

const invalid = (message) => new ApiError(message, "invalid_options");

function typedJson() {
  const strict = byId("options").value.replace(QUOTED_OR_TRAILING_COMMA, (token, double, single) =>
    token === "," ? "" : token.startsWith('"') ? token : JSON.stringify(double ?? single),
  );
  let typed;
  try {
    typed = JSON.parse(strict.trim() || "{}");
  } catch (error) {
    throw invalid(`The other options are not valid JSON (${error.message}). ${EXAMPLE}`);
  }
  if (typed?.constructor !== Object) throw invalid(`The other options are not a JSON object. ${EXAMPLE}`);
  return typed;
}

function show(field, value) {
  if (isTick(field)) field.checked = String(value) !== "false";
  else field.value = value === DEFAULTS[field.id] ? "" : asText(value);
  if (field.selectedIndex === -1) field.value = "";
}

/** What the form shows is what is sent: JSON that says otherwise is refused. */
export function chosenOptions() {
  const chosen = typedJson();
  for (const field of optionFields) {
    const shown = isAtDefault(field) ? (DEFAULTS[field.id] ?? valueOf(field)) : valueOf(field);
    if (chosen[field.id] != null && asText(chosen[field.id]) !== asText(shown)) {
      throw invalid(`${field.id} has one value in its own field and another in the JSON. Keep one.`);
    }
    if (!isAtDefault(field)) chosen[field.id] = valueOf(field);
  }
  return chosen;
}

export function fillOptions(options) {
  const others = { ...options };
  for (const field of optionFields.filter(({ id }) => id in options)) {
    show(field, options[field.id]);
    delete others[field.id];
  }
  byId("options").value = Object.keys(others).length ? JSON.stringify(others) : "";
  byId("more-options").open = Object.keys(options).some((name) => name !== "precision");
}

// A field that was left alone takes up what the JSON says of it.
byId("options").addEventListener("change", () => {
  try {
    const typed = typedJson();
    for (const field of optionFields) if (typed[field.id] != null && isAtDefault(field)) show(field, typed[field.id]);
  } catch {
    // Pressing Compile says what is wrong with it.
  }
});
