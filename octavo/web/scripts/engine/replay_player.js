// Applies a recording's events to the state, with pause, seek and speed.

import { ARROW_STEPS, byId, oncePerFrame, setText } from "../lib/dom.js";
import { clamp, minutes } from "../lib/format.js";
import { parseOrNull, readLines } from "../lib/lines.js";

const BUDGET_MS = 8; // of a frame, so that a far seek leaves the controls alive

/** `packed` is what octavo/web/recording.py makes, in base64: lines of seconds, a space and JSON. */
export async function unpack(packed) {
  const binary = atob(packed);
  const bytes = new Uint8Array(binary.length).map((_, i) => binary.charCodeAt(i));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const lines = [];
  for await (const line of readLines(stream)) lines.push(line);
  return lines;
}

/** Shows the player's controls and starts it. `changed()` follows each frame. */
export function startReplay(lines, state, changed) {
  const length = parseFloat(lines.at(-1));
  const slider = byId("seek");
  const wake = oncePerFrame(frame);
  let next = 0; // the first line that is not applied
  let position = 0;
  let playing = false;
  let lastFrame = 0;

  function setPlaying(wanted) {
    if (wanted && position >= length) seek(0);
    playing = wanted;
    lastFrame = performance.now();
    byId("play").textContent = playing ? "Pause" : "Play";
    wake();
  }

  /** The charts and lists depend on all that went before, so going back means starting again. */
  function seek(seconds) {
    // The slider rounds its value, which must not keep it from the last event.
    position = seconds > length - 1e-6 ? length : Math.max(seconds, 0);
    if (next && parseFloat(lines[next - 1]) > position) {
      state.reset();
      next = 0;
    }
    wake();
  }

  function frame() {
    const began = performance.now();
    if (playing) {
      const passed = clamp((began - lastFrame) / 1000, 0, 0.5); // a hidden tab has no frames
      position = Math.min(position + passed * byId("speed").value, length);
      if (position === length) setPlaying(false);
    }
    lastFrame = began;
    const due = () => parseFloat(lines[next]) <= position;
    while (due() && performance.now() - began < BUDGET_MS) {
      const line = lines[next++];
      state.apply(parseOrNull(line.slice(line.indexOf(" "))), parseFloat(line));
    }
    state.now = due() ? parseFloat(lines[next]) : position;
    const words = `${minutes(position)} / ${minutes(length)}`;
    setText(byId("position"), words);
    slider.value = position;
    slider.setAttribute("aria-valuetext", words);
    byId("engine").setAttribute("aria-busy", due());
    changed();
    if (playing || due()) wake();
  }

  slider.max = length;
  slider.addEventListener("input", () => seek(slider.valueAsNumber));
  slider.addEventListener("keydown", (event) => {
    if (!ARROW_STEPS[event.key]) return;
    event.preventDefault();
    seek(position + ARROW_STEPS[event.key]); // by one second
  });
  byId("play").addEventListener("click", () => setPlaying(!playing));
  byId("player").hidden = false;
  setPlaying(!matchMedia("(prefers-reduced-motion: reduce)").matches);
}
