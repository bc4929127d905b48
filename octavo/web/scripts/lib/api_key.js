// Holds the API key, and runs the dialog that asks for it.

import { byId } from "./dom.js";
import { loadText, save } from "./storage.js";

let key = loadText("key");

export const currentKey = () => key;

/** Whether the server has refused the key, so that requests wait for the user to give another. */
export const keyIsNeeded = () => !byId("unlock").hidden;

function askForKey(refused = false) {
  byId("wrong-key").hidden = !refused;
  if (!byId("lock").open) byId("lock").showModal();
}

/**
 * Asks for a key in place of the one that the server refused. Resolves when the user has entered
 * one, and rejects if the signal aborts first.
 */
export function replaceRefusedKey(signal) {
  askForKey(Boolean(key));
  byId("unlock").hidden = false;
  return new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    // The listener that stores the key was added earlier, so it runs first.
    byId("key-form").addEventListener("submit", resolve, { once: true });
    signal?.addEventListener("abort", () => reject(signal.reason), { once: true });
  });
}

byId("unlock").addEventListener("click", () => askForKey());
byId("cancel-key").addEventListener("click", () => byId("lock").close());
byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  key = byId("key").value.trim();
  save("key", key);
  byId("key").value = "";
  byId("unlock").hidden = true;
  byId("lock").close();
});
