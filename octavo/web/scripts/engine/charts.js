// Draws the last minute of throughput, TTFT and prefix cache hits.

import { byId, el, setText, withAttributes } from "../lib/dom.js";
import { duration, percent, short } from "../lib/format.js";
import { CHART_SECONDS } from "./history.js";

const HEIGHT = 100;
const SETTLED_SECONDS = 0.5; // a second's events have all arrived this long after it ends

// A chart with `per` shows a ratio over finished requests, and the others a rate.
const CHARTS = [
  { title: "Generated", unit: "tokens/s", of: "generated", format: short },
  { title: "Prompt read", unit: "tokens/s", of: "computed", format: short },
  { title: "First token", unit: "mean", of: "ttft", per: "requests", format: duration },
  { title: "Cache hits", unit: "of prompts", of: "cached", per: "prompt", format: percent, top: 1 },
];

const charts = CHARTS.map(addChart);
let drawn = [];

export function drawCharts({ history, now, finished }) {
  const inputs = [history, Math.floor(now / SETTLED_SECONDS), finished[0]];
  if (inputs.every((input, i) => input === drawn[i])) return;
  drawn = inputs;
  for (const draw of charts) draw(history, now);
}

/** Adds a chart to the page, and returns the function that draws it. */
function addChart({ title, unit, of, per, format, top }) {
  const value = el("strong");
  const peakLabel = el("span");
  const [area, line, dots] = ["area", "line", "points"].map((name) => svg("path", { class: name }));
  const viewBox = `0 0 ${CHART_SECONDS - 1} ${HEIGHT}`;
  const plot = svg("svg", { viewBox, preserveAspectRatio: "none", "aria-hidden": true });
  plot.append(area, line, dots);
  const axis = el("footer", el("span", `last ${CHART_SECONDS} s`), peakLabel);
  const parts = [el("figcaption", title), el("p", value, " ", unit), plot, axis];
  byId("charts").append(el("figure.card.chart.note", ...parts));

  return (history, now) => {
    const seconds = history.upTo(per ? Math.floor(now) : Math.floor(now - SETTLED_SECONDS) - 1);
    const ratio = (some) => total(some, of) / (per ? total(some, per) : some.length);
    const points = seconds.map((each, x) => [x, ratio([each])]).filter(([, y]) => y >= 0);
    const peak = Math.max(0, ...points.map(([, y]) => y));
    const scale = top ?? (peak || 1);
    const places = points.map(([x, y]) => `${x},${(HEIGHT * (1 - y / scale)).toFixed(1)}`);
    if (per) {
      line.setAttribute("d", places.map((place) => `M${place}V${HEIGHT}`).join(""));
      dots.setAttribute("d", places.map((place) => `M${place}h0`).join(""));
    } else {
      line.setAttribute("d", `M${places.join("L")}`);
      area.setAttribute("d", `M0,${HEIGHT}L${places.join("L")}V${HEIGHT}z`);
    }
    setText(value, points.length ? format(ratio(seconds.slice(per ? 0 : -1))) : "–");
    setText(peakLabel, peak ? `peak ${format(peak)}` : "");
  };
}

function total(seconds, field) {
  return seconds.reduce((sum, each) => sum + each[field], 0);
}

function svg(tag, attributes) {
  return withAttributes(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes);
}
