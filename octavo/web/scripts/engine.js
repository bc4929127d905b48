// The Engine view: draws the state, at most once a frame and only where it changed.

import { Charts } from "./charts.js";
import { KeyedList, byId, oncePerFrame } from "./dom.js";
import { GeneratorCard } from "./generator.js";
import { Graph } from "./graph.js";
import { Requests } from "./requests.js";

const CARD_INSET = 34; // a card's padding and border, on both sides

/** Gives the function to call when the state has changed. `ownText(request)` may know an answer. */
export function engineView(state, ownText) {
  const [graph, charts, requests] = [new Graph(), new Charts(), new Requests()];
  const cards = new KeyedList(byId("generators"), (it) => it.replica, () => new GeneratorCard());
  const look = { width: 0, edition: 0, textOf };

  function textOf(request) {
    const own = ownText(request);
    return { text: own ?? state.texts.get(request), own: own !== undefined };
  }

  const changed = oncePerFrame(() => {
    if (byId("engine").hidden) return;
    graph.draw(state);
    charts.draw(state);
    cards.show([...state.generators.values()], look);
    byId("no-generator").hidden = state.generators.size > 0 || !state.deployments.length;
    requests.draw(state, textOf);
  });

  function restyled() {
    look.width = byId("generators").clientWidth - CARD_INSET;
    look.edition++;
    changed();
  }

  new ResizeObserver(restyled).observe(byId("charts"));
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", restyled);
  byId("order").addEventListener("change", changed);
  return changed;
}
