// The Engine view: draws the state, at most once a frame and only where it changed.

import { byId, keyedList, oncePerFrame } from "../lib/dom.js";
import { drawCharts } from "./charts.js";
import { drawDeployments } from "./deployments.js";
import { generatorCard } from "./generator_card.js";
import { drawRequests } from "./requests.js";

const CARD_INSET = 34; // a card's padding and border, on both sides

/** Returns the function to call when the state has changed. `ownText(request)` may know an answer. */
export function engineView(state, ownText) {
  const showCards = keyedList(byId("generators"), (it) => it.replica, generatorCard);
  const display = { width: 0, version: 0, textOf };

  function textOf(request) {
    const own = ownText(request);
    return { text: own ?? state.texts.get(request), own: own !== undefined };
  }

  const changed = oncePerFrame(() => {
    if (byId("engine").hidden) return;
    drawDeployments(state);
    drawCharts(state);
    showCards([...state.generators.values()], { ...display, texts: state.textSerial });
    byId("no-generator").hidden = state.generators.size > 0 || !state.deployments.length;
    drawRequests(state, textOf);
  });

  function restyled() {
    display.width = byId("generators").clientWidth - CARD_INSET;
    display.version++;
    changed();
  }

  new ResizeObserver(restyled).observe(byId("charts"));
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", restyled);
  byId("order").addEventListener("change", changed);
  return changed;
}
