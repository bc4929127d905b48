// Applies a recording's events to the state, with pause, seek and speed.

import { byId, oncePerFrame, setText } from "../lib/dom.js";
import { clamp, minutes } from "../lib/format.js";
import { parseOrNull, readLines } from "../lib/lines.js";

const BUDGET_MS = 8; // of a frame, so that a far seek leaves the controls alive
const ARROW_SECONDS = { ArrowLeft: -1, ArrowDown: -1, ArrowRight: 1, ArrowUp: 1 };

/** `packed` is what octavo/web/recording.py makes, in base64: lines of seconds, a space and JSON. */
export async function unpack(packed) {
  const binary = atob(packed);
  const bytes = new Uint8Array(binary.length).map((_, i) => binary.charCodeAt(i));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const lines = [];
  for await (const line of readLines(stream)) lines.push(line);
  return lines;
}

export class ReplayPlayer {
  #next = 0; // the first line that is not applied
  #position = 0;
  #playing = false;
  #lastFrame = 0;
  #wake = oncePerFrame(() => this.#frame());

  constructor(lines, state, changed) {
    Object.assign(this, { lines, state, changed, length: parseFloat(lines.at(-1)) });
    byId("seek").max = this.length;
    byId("seek").addEventListener("input", () => this.#seek(byId("seek").valueAsNumber));
    byId("seek").addEventListener("keydown", (event) => {
      if (!ARROW_SECONDS[event.key]) return;
      event.preventDefault();
      this.#seek(this.#position + ARROW_SECONDS[event.key]);
    });
    byId("play").addEventListener("click", () => this.#play(!this.#playing));
    byId("player").hidden = false;
    this.#play(!matchMedia("(prefers-reduced-motion: reduce)").matches);
  }

  #play(playing) {
    if (playing && this.#position >= this.length) this.#seek(0);
    this.#playing = playing;
    this.#lastFrame = performance.now();
    byId("play").textContent = playing ? "Pause" : "Play";
    this.#wake();
  }

  /** The charts and lists depend on all that went before, so going back means starting again. */
  #seek(position) {
    // The slider rounds its value, which must not keep it from the last event.
    this.#position = position > this.length - 1e-6 ? this.length : Math.max(position, 0);
    if (this.#next && parseFloat(this.lines[this.#next - 1]) > this.#position) {
      this.state.reset();
      this.#next = 0;
    }
    this.#wake();
  }

  #frame() {
    const began = performance.now();
    if (this.#playing) {
      const passed = clamp((began - this.#lastFrame) / 1000, 0, 0.5); // a hidden tab has no frames
      this.#position = Math.min(this.#position + passed * byId("speed").value, this.length);
      if (this.#position === this.length) this.#play(false);
    }
    this.#lastFrame = began;
    const due = () => parseFloat(this.lines[this.#next]) <= this.#position;
    while (due() && performance.now() - began < BUDGET_MS) {
      const line = this.lines[this.#next++];
      this.state.apply(parseOrNull(line.slice(line.indexOf(" "))), parseFloat(line));
    }
    this.state.now = due() ? parseFloat(this.lines[this.#next]) : this.#position;
    const words = `${minutes(this.#position)} / ${minutes(this.length)}`;
    setText(byId("position"), words);
    byId("seek").value = this.#position;
    byId("seek").setAttribute("aria-valuetext", words);
    byId("engine").setAttribute("aria-busy", due());
    this.changed();
    if (this.#playing || due()) this.#wake();
  }
}
