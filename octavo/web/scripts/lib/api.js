// Calls the server that sent the page, and notices when a connection goes silent.

import { currentKey, keyIsNeeded, replaceRefusedKey } from "./api_key.js";
import { asText } from "./coerce.js";
import { parseOrNull, readLines } from "./lines.js";

const BASE = location.origin + location.pathname.replace(/\/*$/, "/");

/**
 * Returns a response with a good status, or throws an error with a `message` to show and a `status`,
 * which is 0 if the server was not reached.
 */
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
    }).catch(() => null);
    if (!response) throw Object.assign(new Error("The server cannot be reached."), { status: 0 });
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

/**
 * Makes a call whose response is a stream of server-sent events. Yields each event's JSON, and null
 * for any other line, such as a keep-alive comment. Calls `onSilence` if no line comes for
 * `silenceSeconds`, unless the page is waiting for the user to enter a key.
 */
export async function* streamEvents(path, { silenceSeconds, onSilence, ...request }) {
  let timer;
  function restartTimer() {
    clearTimeout(timer);
    timer = setTimeout(() => (keyIsNeeded() ? restartTimer() : onSilence()), 1000 * silenceSeconds);
  }

  restartTimer();
  try {
    const { body } = await call(path, request);
    for await (const line of readLines(body)) {
      restartTimer();
      if (line.startsWith("data: [DONE]")) return;
      yield line.startsWith("data:") ? parseOrNull(line.slice(5)) : null;
    }
  } finally {
    clearTimeout(timer);
  }
}
