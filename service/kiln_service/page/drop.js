// Files that are dropped on the form go to the fields that their names suggest.

import { byId } from "./dom.js";
import { dataNamed } from "./source.js";

// Other formats count too, so that the service can say what is wrong with them. Those that may hold only
// weights, such as .safetensors, do not.
const OTHER_MODEL = /\.(pb|ort|tflite|zip|tar|t?gz)$/i;

function put(id, files) {
  const transfer = new DataTransfer();
  for (const file of files) transfer.items.add(file);
  byId(id).files = transfer.files;
  byId(id).dispatchEvent(new Event("input", { bubbles: true }));
}

/** Beside those that the field has. Of two with one name, the newer stays. */
function add(id, files) {
  if (!files.length) return;
  put(id, new Map([...byId(id).files, ...files].map((file) => [file.name, file])).values());
  byId("more-files").open = true;
}

/** Returns what is wrong, if anything. */
function assignToFields({ files, items }) {
  if ([...items].some((item) => item.webkitGetAsEntry()?.isDirectory)) {
    return "A folder cannot be sent from this page. Drop the model's files, or run: kiln compile FOLDER";
  }
  const named = (pattern) => [...files].filter((file) => pattern.test(file.name));
  const candidates = (pattern) => named(pattern).filter((file) => !dataNamed(file.name).length);
  const models = candidates(/\.onnx$/i).length ? candidates(/\.onnx$/i) : candidates(OTHER_MODEL);
  if (models.length > 1) return `A job takes one model, and ${models.length} were dropped.`;
  const samples = named(/\.npz$/i);
  if (models.length) put("model", models);
  add("samples", samples);
  add("data", [...files].filter((file) => !models.includes(file) && !samples.includes(file)));
  return "";
}

export function acceptDrops(form, onError) {
  // The two inputs for particular files take their own drops.
  const isOurs = (event) =>
    event.dataTransfer.types.includes("Files") && !event.target.matches?.("#data, #samples");
  // On the whole document, or a near miss would make the browser leave the page for the file.
  document.addEventListener("dragover", (event) => {
    if (!isOurs(event)) return;
    event.preventDefault();
    form.classList.add("dragging");
  });
  document.addEventListener("dragleave", () => form.classList.remove("dragging"));
  document.addEventListener("drop", (event) => {
    form.classList.remove("dragging");
    if (!isOurs(event)) return;
    event.preventDefault();
    if (form.offsetParent && !byId("model").matches(":disabled")) onError(assignToFields(event.dataTransfer));
  });
}
