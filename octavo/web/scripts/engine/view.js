// The Engine view: draws the state, at most once a frame and only where it changed.

import { KeyedList, byId, oncePerFrame } from "../lib/dom.js";
import { Charts } from "./charts.js";
import { DeploymentGraph } from "./deployments.js";
import { GeneratorCard } from "./generator_card.js";
import { Requests } from "./requests.js";

const CARD_INSET = 34; // a card's padding and border, on both sides

/** Returns the function to call when the state has changed. `ownText(request)` may know an answer. */
export function engineView(state, ownText) {
  const [graph, charts, requests] = [new DeploymentGraph(), new Charts(), new Requests()];
  const cards = new KeyedList(byId("generators"), (it) => it.replica, () => new GeneratorCard());
  const display = { width: 0, version: 0, textOf };

  function textOf(request) {
    const own = ownText(request);
    return { text: own ?? state.texts.get(request), own: own !== undefined };
  }

  const changed = oncePerFrame(() => {
    if (byId("engine").hidden) return;
    graph.draw(state);
    charts.draw(state);
    cards.show([...state.generators.values()], display);
    byId("no-generator").hidden = state.generators.size > 0 || !state.deployments.length;
    requests.draw(state, textOf);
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
