// Holds the API key, and runs the dialog that asks for it.

import { asText } from "./coerce.js";
import { byId } from "./dom.js";
import { load, save } from "./storage.js";

let key = asText(load("key"), Infinity);
const waiting = new Set();

export const currentKey = () => key;

/** Whether the server has refused the key, so that requests wait for the user to give another. */
export const keyIsNeeded = () => !byId("unlock").hidden;

function askForKey(refused = false) {
  byId("wrong-key").hidden = !refused;
  if (!byId("lock").open) byId("lock").showModal();
}

/** Resolves when the user next enters a key, and rejects if the signal aborts first. */
function nextKey(signal) {
  return new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    waiting.add(resolve);
    signal?.addEventListener("abort", () => reject(signal.reason), { once: true });
  });
}

/** Asks for a key in place of the one that the server refused, and resolves when it is entered. */
export async function replaceRefusedKey(signal) {
  askForKey(Boolean(key));
  byId("unlock").hidden = false;
  await nextKey(signal);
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
  for (const resolve of waiting) resolve();
  waiting.clear();
});
