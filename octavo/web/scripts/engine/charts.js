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

export class Charts {
  #charts = CHARTS.map((chart) => new Chart(chart));
  #drawn = null;

  draw({ history, now, finished }) {
    const inputs = [history, Math.floor(now / SETTLED_SECONDS), finished[0]];
    if (inputs.every((input, i) => input === this.#drawn?.[i])) return;
    this.#drawn = inputs;
    const settled = history.upTo(Math.floor(now - SETTLED_SECONDS) - 1);
    const latest = history.upTo(Math.floor(now));
    for (const chart of this.#charts) chart.draw(chart.per ? latest : settled);
  }
}

class Chart {
  #value = el("strong");
  #peak = el("span.peak");
  #area = svg("path", { class: "area" });
  #line = svg("path", { class: "line" });
  #dots = svg("path", { class: "points" });

  constructor(chart) {
    Object.assign(this, chart);
    const viewBox = `0 0 ${CHART_SECONDS - 1} ${HEIGHT}`;
    const plot = svg("svg", { viewBox, preserveAspectRatio: "none", "aria-hidden": true });
    plot.append(this.#area, this.#line, this.#dots);
    const value = el("p", this.#value, " ", chart.unit);
    const axis = el("footer", el("span", `last ${CHART_SECONDS} s`), this.#peak);
    byId("charts").append(el("figure.card.chart", el("figcaption", chart.title), value, plot, axis));
  }

  draw(seconds) {
    const ratio = (some) => total(some, this.of) / (this.per ? total(some, this.per) : some.length);
    const points = seconds.map((each, x) => [x, ratio([each])]).filter(([, y]) => y >= 0);
    const peak = Math.max(0, ...points.map(([, y]) => y));
    const top = this.top ?? (peak || 1);
    const places = points.map(([x, y]) => `${x},${(HEIGHT * (1 - y / top)).toFixed(1)}`);
    if (this.per) {
      this.#line.setAttribute("d", places.map((place) => `M${place}V${HEIGHT}`).join(""));
      this.#dots.setAttribute("d", places.map((place) => `M${place}h0`).join(""));
    } else {
      this.#line.setAttribute("d", `M${places.join("L")}`);
      this.#area.setAttribute("d", `M0,${HEIGHT}L${places.join("L")}V${HEIGHT}z`);
    }
    setText(this.#value, points.length ? this.format(ratio(seconds.slice(this.per ? 0 : -1))) : "–");
    setText(this.#peak, peak ? `peak ${this.format(peak)}` : "");
  }
}

function total(seconds, field) {
  return seconds.reduce((sum, each) => sum + each[field], 0);
}

function svg(tag, attributes) {
  return withAttributes(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes);
}
