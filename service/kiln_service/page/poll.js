// Keeping a view current. Each look stands alone, so a restart of the API only costs a few of them.

import { ApiError } from "./api.js";
import { byId, say } from "./dom.js";

/** Calls `look` until it returns true or the signal aborts. */
export async function poll(look, milliseconds, signal) {
  while (!signal.aborted) {
    try {
      const done = await look();
      say(byId("outage"), "");
      if (done) return;
    } catch (error) {
      if (!(error instanceof ApiError)) throw error;
      if (!signal.aborted) say(byId("outage"), `${error.message} This page keeps trying.`);
    }
    await new Promise((resolve) => setTimeout(resolve, document.hidden ? 5 * milliseconds : milliseconds));
  }
}
