// Shows the view that the address names: #/jobs/ID, #/again/ID, or else the form and the list.

import { byId } from "./dom.js";
import { showJob } from "./job.js";
import { showJobList } from "./job-list.js";
import { showForm } from "./submit.js";

let view = new AbortController();

function route() {
  view.abort();
  view = new AbortController();
  // Whatever follows the id, such as a full stop from the sentence that the link was in, is ignored.
  const [, name, id] = location.hash.toLowerCase().match(/^#\/(jobs|again)\/([\w-]+)/) ?? [];
  byId("job").hidden = name !== "jobs";
  byId("home").hidden = name === "jobs";
  document.title = "Kiln";
  if (name === "jobs") {
    showJob(id, view.signal);
  } else {
    showForm(id, view.signal);
    showJobList(view.signal);
  }
}

addEventListener("hashchange", () => {
  route();
  scrollTo(0, 0);
  document.querySelector("main > :not([hidden]) h1").focus({ preventScroll: true });
});
route();
