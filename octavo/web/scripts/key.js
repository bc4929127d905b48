// Holds the API key, and runs the dialog that asks for it.

import { byId } from "./dom.js";
import { asText } from "./fields.js";
import { load, save } from "./storage.js";

let key = asText(load("key"), Infinity);
let fallback = ""; // a key that worked, and that the user has replaced
const waiting = new Set();

export const currentKey = () => key;

/** Whether the server has refused the key, so that requests wait for the user to give another. */
export const keyIsNeeded = () => !byId("unlock").hidden;

export function askForKey(title = "This server needs a key", refused = false) {
  byId("lock-title").textContent = title;
  byId("wrong-key").hidden = !refused;
  if (!byId("lock").open) byId("lock").showModal();
}

/** Resolves when the user next enters a key, and rejects if the signal aborts first. */
export function nextKey(signal) {
  return new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    waiting.add(resolve);
    signal?.addEventListener("abort", () => reject(signal.reason), { once: true });
  });
}

/** Resolves when there is another key to try: the one that worked before, or else a new one. */
export async function replaceRefusedKey(signal) {
  askForKey(undefined, Boolean(key));
  if (fallback) return setKey(fallback, "");
  byId("unlock").hidden = false;
  await nextKey(signal);
}

function setKey(next, nextFallback) {
  [key, fallback] = [next, nextFallback];
  save("key", key);
}

byId("unlock").addEventListener("click", () => askForKey());
byId("cancel-key").addEventListener("click", () => byId("lock").close());
byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  setKey(byId("key").value.trim(), keyIsNeeded() ? "" : key);
  byId("key").value = "";
  byId("unlock").hidden = true;
  byId("lock").close();
  for (const resolve of waiting) resolve();
  waiting.clear();
});
