// Calls the server that sent the page, and asks for its key when it wants one.

import { byId } from "./dom.js";

const BASE = location.origin + location.pathname.replace(/\/*$/, "/");
const STORED = `octavo key for ${BASE}`;

let key = withStorage((storage) => storage.getItem(STORED));
const waiting = new Set();

/** Gives a response with a good status, or throws an error that can be shown. */
export async function call(path, { body, signal } = {}) {
  for (;;) {
    const offered = key;
    const response = await fetch(BASE + path, {
      method: body ? "POST" : "GET",
      body: body && JSON.stringify(body),
      headers: {
        ...(body && { "Content-Type": "application/json" }),
        ...(offered && { Authorization: `Bearer ${offered}` }),
      },
      cache: "no-store",
      signal,
    }).catch(() => {
      throw new Error("The server cannot be reached.");
    });
    if (response.ok) return response;
    const report = await response.json().catch(() => null);
    if (response.status !== 401) {
      throw new Error(report?.error?.message ?? `The server answered ${response.status}.`);
    }
    if (offered === key) await anotherKey(signal);
  }
}

function anotherKey(signal) {
  byId("wrong-key").hidden = !key;
  byId("unlock").hidden = false;
  if (!byId("lock").open) byId("lock").showModal();
  return new Promise((resolve, reject) => {
    waiting.add(resolve);
    signal?.addEventListener("abort", () => reject(signal.reason), { once: true });
  });
}

/** A browser that blocks storage throws; the key then lasts until the page is left. */
function withStorage(use) {
  try {
    return use(sessionStorage);
  } catch {
    return null;
  }
}

byId("unlock").addEventListener("click", () => byId("lock").showModal());
byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  key = byId("key").value.trim();
  withStorage((storage) => storage.setItem(STORED, key));
  byId("key").value = "";
  byId("unlock").hidden = true;
  byId("lock").close();
  for (const resolve of waiting) resolve();
  waiting.clear();
});
