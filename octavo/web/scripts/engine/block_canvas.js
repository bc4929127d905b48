// Paints KV blocks on canvases. Where a block is large enough, its state shows by shape as well as
// by colour.

import { BLOCK_STATES } from "./state.js";

const [FREE, USED, SHARED, CACHED] = BLOCK_STATES.keys();
const STRIP_COLUMN = 3; // pixels
const NUMBERED_PITCH = 18;

/**
 * Paints the blocks from `frame.first` up to `frame.end`, in cells that are `frame.pitch` pixels apart.
 * `table` lists the blocks to pick out, in order.
 */
export function paintGrid(canvas, map, frame, table) {
  const { first, end, columns, rows, pitch } = frame;
  const { context, colour } = begin(canvas, columns * pitch, rows * pitch);
  const side = pitch - (pitch > 20 ? 3 : pitch > 9 ? 2 : 1);
  const corner = (block) => [
    ((block - first) % columns) * pitch,
    Math.floor((block - first) / columns) * pitch,
  ];
  const square = (block, inset, fill) => {
    const [x, y] = corner(block);
    const box = [x + inset, y + inset, side - 2 * inset, side - 2 * inset];
    context.fillStyle = fill;
    if (pitch < 12) return context.fillRect(...box);
    context.beginPath();
    context.roundRect(...box, Math.max(side / 5 - inset, 1));
    context.fill();
  };
  const paint = (block, plain) => {
    const state = map[block];
    square(block, 0, colour[BLOCK_STATES[state]]);
    if (state === CACHED && side > 4) square(block, pitch < 12 ? 1 : 1.5, colour["cached-fill"]);
    if (state === SHARED && side > 6 && !plain) square(block, side * 0.37, colour["on-shared"]);
  };

  context.globalAlpha = table ? 0.25 : 1;
  for (let block = first; block < end; block++) paint(block);
  context.globalAlpha = 1;

  const shown = (table ?? []).map((block, place) => ({ block, place }));
  const visible = shown.filter(({ block }) => block >= first && block < end);
  context.strokeStyle = colour.muted;
  context.beginPath();
  for (const { block } of visible) context.lineTo(...corner(block).map((at) => at + side / 2));
  context.stroke();
  context.font = `600 ${Math.floor(side * 0.46)}px ${getComputedStyle(canvas).fontFamily}`;
  Object.assign(context, { textAlign: "center", textBaseline: "middle" });
  for (const { block, place } of visible) {
    paint(block, pitch >= NUMBERED_PITCH);
    if (pitch < NUMBERED_PITCH) continue;
    const [x, y] = corner(block);
    context.fillStyle = colour[map[block] === USED ? "on-used" : "on-shared"];
    context.fillText(place + 1, x + side / 2, y + side / 2 + 0.5, side - 2);
  }
}

/** The whole pool from left to right. Each column stacks the states of its share of the blocks. */
export function paintStrip(canvas, map, frame, table) {
  const [width, height] = [frame.columns * frame.pitch, 22];
  const { context, colour } = begin(canvas, width, height);
  const columns = Math.floor(width / STRIP_COLUMN);
  const xOf = (block) => (block / map.length) * columns * STRIP_COLUMN;
  context.fillStyle = colour.free;
  context.fillRect(0, 0, xOf(map.length), height);
  for (let column = 0; column < columns; column++) {
    const start = Math.floor((column * map.length) / columns);
    const end = Math.max(Math.floor(((column + 1) * map.length) / columns), start + 1);
    const counts = [0, 0, 0, 0];
    for (let block = start; block < end; block++) counts[map[block]]++;
    if (counts[FREE] === end - start) continue;
    let y = height;
    for (const state of [SHARED, USED, CACHED].filter((it) => counts[it])) {
      const tall = Math.max((height * counts[state]) / (end - start), 1);
      context.fillStyle = colour[state === CACHED ? "cached-strip" : BLOCK_STATES[state]];
      context.fillRect(column * STRIP_COLUMN, (y -= tall), STRIP_COLUMN, tall);
    }
  }
  context.fillStyle = context.strokeStyle = colour.ink;
  for (const x of new Set(table?.map((block) => Math.floor(xOf(block))))) context.fillRect(x, 0, 2, 6);
  context.lineWidth = 1.5;
  context.strokeRect(xOf(frame.first) + 1, 1, Math.max(xOf(frame.end - frame.first) - 2, 3), height - 2);
}

/** Clears a canvas at this size in CSS pixels, and reads the theme's colours. */
function begin(canvas, width, height) {
  const size = [width, height].map((length) => Math.round(length * devicePixelRatio));
  if (canvas.width !== size[0] || canvas.height !== size[1]) [canvas.width, canvas.height] = size;
  Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
  const context = canvas.getContext("2d");
  context.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
  context.clearRect(0, 0, width, height);
  const style = getComputedStyle(canvas);
  const names = [...BLOCK_STATES, "cached-fill", "cached-strip", "on-used", "on-shared", "ink", "muted"];
  const colour = Object.fromEntries(names.map((it) => [it, style.getPropertyValue(`--${it}`)]));
  return { context, colour };
}
