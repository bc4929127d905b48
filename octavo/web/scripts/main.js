// Starts the page: a replay if it carries a recording, and else the chat and the live engine.

import { Chat } from "./chat/chat.js";
import { eventStream } from "./engine/event_stream.js";
import { startReplay, unpack } from "./engine/replay_player.js";
import { EngineState } from "./engine/state.js";
import { engineView } from "./engine/view.js";
import { byId, setText } from "./lib/dom.js";
import { timeOfDay } from "./lib/format.js";

const state = new EngineState();

function report(kind, words) {
  document.body.dataset.link = kind;
  setText(byId("link"), words);
}

function live() {
  const chat = new Chat();
  const setStreaming = eventStream(state, engineView(state, (request) => chat.textOf(request)), report);
  const wide = matchMedia("(min-width: 1000px)");

  function arrange() {
    const asked = ["chat", "engine"].find((name) => location.hash === `#/${name}`);
    const view = (document.body.dataset.view = asked ?? (wide.matches ? "both" : "chat"));
    byId("chat").hidden = view === "engine";
    byId("engine").hidden = view === "chat";
    for (const link of byId("views").children) link.ariaCurrent = String(link.hash === `#/${view}`);
    setStreaming(view !== "chat" && !document.hidden);
  }

  addEventListener("hashchange", arrange);
  document.addEventListener("visibilitychange", arrange);
  wide.addEventListener("change", arrange);
  arrange();
}

async function replay(packed) {
  document.body.dataset.view = "replay";
  byId("views").hidden = true;
  byId("engine").hidden = false;
  report("waiting", "Loading");
  const lines = await unpack(packed);
  const changed = engineView(state, () => undefined);
  byId("link").ariaLive = "off";
  startReplay(lines, state, () => {
    report("replay", `Recorded at ${timeOfDay(state.timestamp)}`);
    changed();
  });
}

if (byId("recording").textContent) replay(byId("recording").textContent);
else live();
