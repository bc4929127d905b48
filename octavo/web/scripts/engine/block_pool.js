// Shows a generator's KV block pool: a grid of as many blocks as stay legible, and a strip of all.

import { ARROW_STEPS, el, setText, withAttributes } from "../lib/dom.js";
import { clamp, plural, runs, shortId, whole } from "../lib/format.js";
import { paintGrid, paintStrip } from "./block_canvas.js";
import { BLOCK_STATES } from "./state.js";

const HEIGHT = 144;
const PITCHES = [24, 18, 12, 8, 6];
const WORDS = { used: "in use", shared: "shared", cached: "cached", free: "free" };

export class BlockPool {
  #generator;
  #frame = { first: 0, end: 0, columns: 1, rows: 1, pitch: 1 };
  #first = 0; // where the reader has put the grid
  #sequence = null;
  #block = null;

  #grid = withAttributes(el("canvas.grid"), { role: "img" });
  #strip = withAttributes(el("canvas.strip"), {
    role: "slider",
    tabindex: 0,
    "aria-label": "The whole pool, and the part of it in the grid",
    "aria-valuemin": 0,
  });
  #caption = el("figcaption");
  #counts = Object.keys(WORDS).map((state) => ({ state, node: el("b") }));

  constructor() {
    const entry = ({ state, node }) => el("li", el(`i.swatch.${state}`), node, ` ${WORDS[state]}`);
    const legend = el("ul.legend.note", ...this.#counts.map(entry));
    this.node = el("figure.pool", legend, el("div", this.#grid), this.#strip, this.#caption);
    this.#grid.addEventListener("pointermove", (event) => this.#point(event));
    this.#grid.addEventListener("pointerleave", () => this.#point(null));
    this.#strip.addEventListener("pointerdown", (event) => this.#drag(event));
    this.#strip.addEventListener("pointermove", (event) => this.#drag(event));
    this.#strip.addEventListener("keydown", (event) => this.#press(event));
  }

  show(generator, width) {
    [this.#generator, this.width] = [generator, width];
    const { blocks } = generator;
    for (const { state, node } of this.#counts) setText(node, whole(blocks[state]));
    const counts = this.#counts.map(({ state }) => `${whole(blocks[state])} ${WORDS[state]}`);
    this.#grid.setAttribute("aria-label", `Blocks: ${counts.join(", ")}`);
    this.#paint();
  }

  /** Picks out the blocks of the sequence with this id, or of none. */
  follow(id) {
    this.#sequence = id;
    this.#paint();
  }

  #paint() {
    const { map, tables } = this.#generator;
    const table = tables.get(this.#sequence);
    const frame = (this.#frame = this.#fit(table));
    const range = `${whole(frame.first)}–${whole(frame.end - 1)}`;
    paintGrid(this.#grid, map, frame, table);
    this.#strip.hidden = frame.end - frame.first === map.length;
    if (!this.#strip.hidden) paintStrip(this.#strip, map, frame, table);
    withAttributes(this.#strip, {
      "aria-valuemax": map.length,
      "aria-valuenow": frame.first,
      "aria-valuetext": `Blocks ${range}`,
    });
    setText(this.#caption, this.#aboutTable(table) ?? this.#aboutBlock() ?? this.#aboutPool(range));
  }

  /**
   * Picks the grid's frame: the largest cells that still show every block that is not free. The
   * engine takes low block numbers first, so those are near the start.
   */
  #fit(table) {
    const { map } = this.#generator;
    let touched = map.length;
    while (touched && !map[touched - 1]) touched--;
    const across = (pitch) => Math.max(Math.floor(this.width / pitch), 1);
    const pitch = PITCHES.find((it) => (across(it) * HEIGHT) / it >= touched) ?? PITCHES.at(-1);
    const columns = across(pitch);
    const allRows = Math.ceil(map.length / columns);
    const rows = Math.min(HEIGHT / pitch, allRows);
    const inGrid = (block) => block >= this.#first && block < this.#first + columns * rows;
    const away = table?.length && !inGrid(table.at(-1));
    const row = away ? table.at(-1) / columns - rows / 2 : this.#first / columns;
    const first = clamp(Math.floor(row), 0, allRows - rows) * columns;
    return { first, end: Math.min(first + columns * rows, map.length), columns, rows, pitch };
  }

  #aboutTable(table) {
    const { request } = this.#generator.running.find(({ id }) => id === this.#sequence) ?? {};
    return table && `${shortId(request)} holds ${plural(table.length, "block")}: ${runs(table)}`;
  }

  #aboutBlock() {
    const { map, running, tables } = this.#generator;
    const state = WORDS[BLOCK_STATES[map[this.#block]]];
    if (!state) return null;
    const holders = running.filter(({ id }) => tables.get(id).includes(this.#block));
    const names = holders.slice(0, 6).map(({ request }) => shortId(request));
    if (holders.length > names.length) names.push(`${holders.length - names.length} more`);
    return `Block ${this.#block} is ${state}${names.length ? ` by ${names.join(", ")}` : ""}`;
  }

  #aboutPool(range) {
    const { map, block_size } = this.#generator;
    if (!map.length) return "This generator has no blocks.";
    const size = `${plural(map.length, "block")} of ${plural(block_size, "token")}`;
    return this.#strip.hidden ? size : `${size}. The grid shows ${range}; drag the strip to move it.`;
  }

  #point(event) {
    const { first, columns, pitch } = this.#frame;
    const cell = (offset) => Math.max(Math.floor(offset / pitch), 0);
    const block = event && first + cell(event.offsetY) * columns + cell(event.offsetX);
    if (block === this.#block) return;
    this.#block = block;
    this.#paint();
  }

  #drag(event) {
    if (!(event.buttons & 1)) return;
    this.#strip.setPointerCapture(event.pointerId);
    const { columns, rows } = this.#frame;
    const middle = (event.offsetX / this.#strip.clientWidth) * this.#generator.map.length;
    this.#move(middle - (columns * rows) / 2);
  }

  #press(event) {
    const { first, columns, rows } = this.#frame;
    const pages = { PageDown: -rows, PageUp: rows, Home: -Infinity, End: Infinity };
    const by = ARROW_STEPS[event.key] ?? pages[event.key];
    if (!by) return;
    event.preventDefault();
    this.#move(first + by * columns);
  }

  #move(first) {
    this.#first = clamp(first, 0, this.#generator.map.length);
    this.#paint();
  }
}
