// Keeps values across a reload, in the tab's session storage. Tabs and route prefixes share none.

import { asText } from "./coerce.js";
import { byId } from "./dom.js";

const PREFIX = `octavo ${location.pathname.replace(/\/*$/, "/")} `;

const unsaved = new Set();

/** Returns what was saved, or null. Another version may have saved it, so check its type. */
export function load(name) {
  try {
    return JSON.parse(sessionStorage.getItem(PREFIX + name));
  } catch {
    return null;
  }
}

export const loadText = (name) => asText(load(name), Infinity);

/** Saves a value as JSON, or shows a notice if the storage is full or blocked. */
export function save(name, value) {
  try {
    sessionStorage.setItem(PREFIX + name, JSON.stringify(value));
    unsaved.delete(name);
  } catch {
    unsaved.add(name);
  }
  byId("unsaved").hidden = unsaved.size === 0;
}

/** Calls `saveAll` when the page is left or hidden: a phone may discard a hidden tab. */
export function beforeLeaving(saveAll) {
  addEventListener("pagehide", saveAll);
  document.addEventListener("visibilitychange", () => document.hidden && saveAll());
}
