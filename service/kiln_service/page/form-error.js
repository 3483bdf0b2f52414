// The form's one error, shown below the field at fault, or else above the button.

import { byId, say } from "./dom.js";

const FIELD_AT_FAULT = {
  invalid_model: "model",
  invalid_shape_hints: "shape_hints",
  invalid_target: "target",
  invalid_options: "options",
};

const form = byId("submit-form");

function fieldAtFault(message, code) {
  const isNamed = (field) => code === "invalid_options" && message.includes(`Option ${field.id} `);
  return [...form.querySelectorAll("[data-option]")].find(isNamed) ?? byId(FIELD_AT_FAULT[code]);
}

export function showError(message, code) {
  const notice = byId("submit-error");
  const field = fieldAtFault(message, code);
  (field?.closest(".pair") ?? field?.closest(".field") ?? byId("submit-fields")).after(notice);
  say(notice, message);
  form.querySelector("[aria-invalid]")?.removeAttribute("aria-invalid");
  if (field) {
    field.setAttribute("aria-invalid", "true");
    field.closest("details")?.setAttribute("open", "");
    field.focus();
  }
  if (message) notice.scrollIntoView({ block: "nearest" });
}
