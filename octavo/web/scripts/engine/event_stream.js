// Applies the server's live events to the state, and reconnects, while the Engine view is visible.

import { SilenceTimer, call } from "../lib/api.js";
import { asCount } from "../lib/coerce.js";
import { clamp } from "../lib/format.js";
import { parseEvent, readLines } from "../lib/lines.js";

const SILENCE_SECONDS = 40; // the server sends something every 15 s
const RETRY_MS = { first: 500, longest: 8000 };
const MAX_DELAY_SECONDS = 1; // an event counts as at most this old, whatever its node's clock says

export class EventStream {
  #aborter = null;

  /** `changed()` follows each event, and `report(kind, words)` each change of the connection. */
  constructor(state, changed, report) {
    Object.assign(this, { state, changed, report });
  }

  set active(wanted) {
    if (wanted === Boolean(this.#aborter)) return;
    this.#aborter?.abort();
    this.#aborter = wanted ? new AbortController() : null;
    if (wanted) this.#follow(this.#aborter.signal);
    else this.report("off", "");
  }

  async #follow(signal) {
    const ticking = setInterval(() => this.#tick(), 500);
    this.report("waiting", "Connecting");
    for (let pause = RETRY_MS.first; !signal.aborted; ) {
      const heard = await this.#listen(signal);
      if (signal.aborted) break;
      this.report("lost", "Reconnecting");
      pause = heard ? RETRY_MS.first : Math.min(2 * pause, RETRY_MS.longest);
      await new Promise((resolve) => setTimeout(resolve, pause));
    }
    clearInterval(ticking);
  }

  /** Reads one connection to its end. Tells whether a snapshot came. */
  async #listen(stopped) {
    const silent = new AbortController();
    const signal = AbortSignal.any([stopped, silent.signal]);
    const silence = new SilenceTimer(SILENCE_SECONDS, () => silent.abort());
    let offset;
    try {
      const { body } = await call("engine/events", { signal });
      for await (const line of readLines(body)) {
        silence.restart();
        const event = parseEvent(line);
        if (!event || signal.aborted) continue;
        const [now, timestamp] = [this.#tick(), asCount(event.timestamp)];
        if (event.type === "snapshot") {
          offset = now - timestamp;
          this.report("live", "Live");
        }
        this.state.apply(event, clamp(timestamp + (offset ?? 0), now - MAX_DELAY_SECONDS, now));
      }
    } catch (error) {
      if (!signal.aborted) console.info(`The event stream failed: ${error.message}`);
    }
    silence.cancel();
    return offset !== undefined;
  }

  #tick() {
    this.changed();
    return (this.state.now = performance.now() / 1000);
  }
}
