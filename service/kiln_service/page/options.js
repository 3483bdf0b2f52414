// The form's options. The JSON box holds them all, and is what is sent. Each field shows and edits one member.

import { ApiError } from "./api.js";
import { byId, html } from "./dom.js";
import { showError } from "./form-error.js";

const EXAMPLE = 'Write an object such as {"max_batch_size": 32}.';
const LOOSE =
  /"(?:[^"\\]|\\.)*"|[“-„]([^“-„]*)[“-„]|['‘-‚]([^'‘-‚]*)['‘-‚]|,(?=\s*([\]}]|$))|\b(True|False|None)\b/g;
const STRICT = { ",": "", True: "true", False: "false", None: "null" };
const NO = /^(false|f|no|n|off|0)$/i;

const box = byId("options");
const fields = [...document.querySelectorAll("[data-option]")];
const accuracyFields = fields.filter((field) => byId("accuracy").contains(field));

let shown = {}; // What the box last held that could be read.

const isTick = (field) => field.type === "checkbox";
const isList = (field) => field instanceof HTMLSelectElement;
const defaultOf = (field) =>
  isTick(field) ? field.defaultChecked : isList(field) ? field.querySelector("[selected]").value : "";

/** The box's text as strict JSON. Throws unless it is an object. */
export function optionsJson() {
  const mend = (token, double, single) =>
    STRICT[token] ?? (token.startsWith('"') ? token : JSON.stringify(double ?? single));
  const text = box.value.replace(LOOSE, mend).trim() || "{}";
  try {
    JSON.parse(text);
  } catch (error) {
    throw new ApiError(`The options are not valid JSON (${error.message}). ${EXAMPLE}`, "invalid_options");
  }
  if (text.startsWith("{")) return text;
  throw new ApiError(`The options are not a JSON object. ${EXAMPLE}`, "invalid_options");
}

export function setOptions(options) {
  write(options);
  showInFields(options);
}

function write(options) {
  const members = Object.entries(options).map((pair) => pair.map((part) => JSON.stringify(part)).join(": "));
  box.value = members.length ? `{${members.join(", ")}}` : "";
}

/** The field that is being typed in is left alone, or "0." could never become "0.9". */
function showInFields(options, edited) {
  shown = options;
  for (const field of fields) if (field !== edited) show(field, options[field.id]);
  byId("accuracy").hidden =
    byId("precision").value === "fp32" && !accuracyFields.some((field) => field.value || field === edited);
  box.dispatchEvent(new Event("shown"));
}

function show(field, value) {
  const asText = (item) => (typeof item === "string" ? item : JSON.stringify(item));
  const text = [value ?? []].flat().map(asText).join(", ") || String(defaultOf(field));
  if (isTick(field)) {
    field.checked = !NO.test(text);
    return;
  }
  if (isList(field)) {
    // Another spelling, or a mistake that the service will name.
    field.querySelector(".typed")?.remove();
    const isListed = [...field.options].some((option) => option.value === text);
    if (!isListed) field.append(html("option", { class: "typed", value: text }, text));
  }
  field.value = text;
}

function valueOf(field) {
  if (isTick(field)) return field.checked;
  const text = field.value.trim();
  return field.inputMode && text && Number.isFinite(Number(text)) ? Number(text) : text;
}

function takeFrom(field) {
  let options;
  try {
    options = { ...JSON.parse(optionsJson()), [field.id]: valueOf(field) };
  } catch (error) {
    showInFields(shown);
    showError(`${error.message} The fields cannot change until it is mended.`, error.code);
    return;
  }
  if (options[field.id] === defaultOf(field)) {
    delete options[field.id];
    if (field.id === "precision") for (const { id } of accuracyFields) delete options[id];
  }
  write(options);
  showInFields(options, field);
}

for (const field of fields) field.addEventListener("input", () => takeFrom(field));
box.addEventListener("input", () => {
  try {
    showInFields(JSON.parse(optionsJson()));
  } catch (error) {
    if (!(error instanceof ApiError)) throw error; // Half-typed JSON is no mistake yet.
  }
});
