// Files that are dropped on the form go to the fields that their names suggest.

import { byId } from "./dom.js";

function put(id, files) {
  if (!files.length) return;
  const transfer = new DataTransfer();
  for (const file of files) transfer.items.add(file);
  byId(id).files = transfer.files;
  byId(id).dispatchEvent(new Event("input", { bubbles: true }));
  if (id !== "model") byId("more-files").open = true;
}

function assignToFields(files, onError) {
  const ending = (suffix) => files.filter((file) => file.name.toLowerCase().endsWith(suffix));
  const [models, samples] = [ending(".onnx"), ending(".npz")];
  if (models.length > 1) return onError(`A job takes one model, and ${models.length} were dropped.`);
  const data = files.filter((file) => !models.includes(file) && !samples.includes(file));
  put("model", models);
  put("samples", samples);
  put("data", data);
  onError("");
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
    if (form.offsetParent && !byId("model").matches(":disabled"))
      assignToFields([...event.dataTransfer.files], onError);
  });
}
