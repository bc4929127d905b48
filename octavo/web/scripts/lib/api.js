// Calls the server that sent the page, and notices when a connection goes silent.

import { currentKey, keyIsNeeded, replaceRefusedKey } from "./api_key.js";
import { asText } from "./coerce.js";

const BASE = location.origin + location.pathname.replace(/\/*$/, "/");

/** Returns a response with a good status, or throws an error with a `message` to show and a `status`. */
export async function call(path, { body, signal } = {}) {
  for (;;) {
    const key = currentKey();
    const response = await fetch(BASE + path, {
      method: body ? "POST" : "GET",
      body: body && JSON.stringify(body),
      headers: {
        ...(body && { "Content-Type": "application/json" }),
        ...(key && { Authorization: `Bearer ${key}` }),
      },
      cache: "no-store",
      signal,
    }).catch(() => {
      throw new Error("The server cannot be reached.");
    });
    if (response.ok) return response;
    const { status } = response;
    const report = await response.json().catch(() => null);
    if (status !== 401) {
      const message = asText(report?.error?.message, Infinity) || `The server answered ${status}.`;
      throw Object.assign(new Error(message), { status });
    }
    if (key === currentKey()) await replaceRefusedKey(signal);
  }
}

/** Calls `onSilence` when `restart` has not been called for a while, unless the key is awaited. */
export class SilenceTimer {
  #timer;

  constructor(seconds, onSilence) {
    Object.assign(this, { seconds, onSilence });
    this.restart();
  }

  restart() {
    this.cancel();
    const expire = () => (keyIsNeeded() ? this.restart() : this.onSilence());
    this.#timer = setTimeout(expire, 1000 * this.seconds);
  }

  cancel() {
    clearTimeout(this.#timer);
  }
}
