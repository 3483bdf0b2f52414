// The API key: asking for it, keeping it in this browser, and forgetting it.

import { byId, keepingFocus, say } from "./dom.js";

const STORED = "kiln-api-key";
const LOAN_SECONDS = 60;

let answer = null; // All the requests that were refused wait for one answer.

export const currentKey = () => localStorage.getItem(STORED);

/** Resolves when there is another key to try than the one that was refused. */
export async function askForKey(refused) {
  if (currentKey() && currentKey() !== refused) return;
  answer ??= new Promise((resolve) => {
    localStorage.removeItem(STORED);
    showForm(true);
    say(byId("key-error"), refused && "The service does not know that key.");
    byId("key").select();
    byId("key-form").onsubmit = (event) => {
      event.preventDefault();
      const key = byId("key").value.trim();
      if (!/^[!-~]+$/.test(key)) return say(byId("key-error"), "A key is ASCII text without spaces.");
      localStorage.setItem(STORED, key);
      const heading = document.querySelector("main > :not([hidden]) h1");
      keepingFocus(byId("key-form"), heading, () => showForm(false));
      answer = null;
      resolve();
    };
  });
  await answer;
}

function showForm(shown) {
  byId("key-form").hidden = !shown;
  document.querySelector("main").hidden = shown;
  byId("forget-key").hidden = !currentKey();
}

/** A link can send no header. This cookie lets the browser itself stream an artifact to disk. */
export const lendKey = () => currentKey() && setCookie(encodeURIComponent(currentKey()), LOAN_SECONDS);

/** One path for all jobs, so that any tab can end the loan, even after a reload. */
function setCookie(value, seconds) {
  const path = new URL("jobs", location).pathname;
  const secure = location.protocol === "https:" ? "; Secure" : "";
  document.cookie = `kiln_key=${value}; Path=${path}; Max-Age=${seconds}; SameSite=Strict${secure}`;
}

byId("forget-key").hidden = !currentKey();
byId("forget-key").addEventListener("click", () => {
  localStorage.removeItem(STORED);
  setCookie("", 0);
  location.reload();
});
