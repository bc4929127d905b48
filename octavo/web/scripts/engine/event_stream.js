// Applies the server's live events to the state, and reconnects, while the Engine view is visible.

import { streamEvents } from "../lib/api.js";
import { asCount } from "../lib/coerce.js";
import { clamp } from "../lib/format.js";

const SILENCE_SECONDS = 40; // the server sends something every 15 s
const RETRY_MS = { first: 500, longest: 8000 };
const MAX_DELAY_SECONDS = 1; // an event counts as at most this old, whatever its node's clock says

/**
 * Returns a function that turns the stream on or off. `changed()` follows each event, and
 * `report(kind, words)` each change of the connection.
 */
export function eventStream(state, changed, report) {
  let aborter = null;

  async function follow(signal) {
    const ticking = setInterval(tick, 500);
    report("waiting", "Connecting");
    for (let pause = RETRY_MS.first; !signal.aborted; ) {
      const heard = await listen(signal);
      if (signal.aborted) break;
      report("lost", "Reconnecting");
      pause = heard ? RETRY_MS.first : Math.min(2 * pause, RETRY_MS.longest);
      await new Promise((resolve) => setTimeout(resolve, pause));
    }
    clearInterval(ticking);
  }

  /** Reads one connection to its end. Tells whether a snapshot came. */
  async function listen(stopped) {
    const silent = new AbortController();
    const signal = AbortSignal.any([stopped, silent.signal]);
    const options = { signal, silenceSeconds: SILENCE_SECONDS, onSilence: () => silent.abort() };
    let offset;
    try {
      for await (const event of streamEvents("engine/events", options)) {
        if (!event || signal.aborted) continue;
        const [now, timestamp] = [tick(), asCount(event.timestamp)];
        if (event.type === "snapshot") {
          offset = now - timestamp;
          report("live", "Live");
        }
        state.apply(event, clamp(timestamp + (offset ?? 0), now - MAX_DELAY_SECONDS, now));
      }
    } catch (error) {
      if (!signal.aborted) console.info(`The event stream failed: ${error.message}`);
    }
    return offset !== undefined;
  }

  function tick() {
    changed();
    return (state.now = performance.now() / 1000);
  }

  return (wanted) => {
    if (wanted === Boolean(aborter)) return;
    aborter?.abort();
    aborter = wanted ? new AbortController() : null;
    if (wanted) follow(aborter.signal);
    else report("off", "");
  };
}
