// The Chat view: the conversation, its settings and the model picker.

import { Answer } from "./answer.js";
import { call } from "./api.js";
import { button, byId, el, oncePerFrame } from "./dom.js";

const RETRY_MS = 3000;

export class Chat {
  #turns = []; // each {prompt, answer}
  #regenerate = button("Regenerate", () => this.#answerAgain());
  #draw = oncePerFrame(() => this.#keepingToEnd(() => this.#answer?.draw()));

  constructor() {
    byId("composer").addEventListener("submit", (event) => {
      event.preventDefault();
      if (this.#ask(byId("prompt").value)) byId("prompt").value = "";
    });
    byId("prompt").addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
      event.preventDefault();
      byId("composer").requestSubmit();
    });
    byId("chat").addEventListener("keydown", ({ key }) => key === "Escape" && this.#answer?.stop());
    byId("stop").addEventListener("click", () => this.#answer.stop());
    byId("clear").addEventListener("click", () => this.#clear());
    byId("tune").addEventListener("click", () => showSettings(byId("settings").hidden));
    for (const example of byId("welcome").querySelectorAll("button")) {
      example.addEventListener("click", () => this.#ask(example.textContent));
    }
    listModels();
  }

  /** What has come of an answer, if this page asked for it. */
  textOf(request) {
    const answer = this.#turns.find((turn) => turn.answer.request === request)?.answer;
    return answer && answer.reasoning + answer.content;
  }

  get #answer() {
    return this.#turns.at(-1)?.answer;
  }

  #ask(prompt) {
    if (!prompt.trim() || this.#answer?.streaming || !settingsAreValid()) return false;
    byId("welcome").hidden = true;
    byId("turns").append(el("article.question", prompt));
    this.#run(prompt);
    return true;
  }

  #answerAgain() {
    if (!settingsAreValid()) return;
    const { prompt, answer } = this.#turns.pop();
    answer.node.remove();
    this.#run(prompt);
  }

  async #run(prompt) {
    const model = byId("model").value;
    const body = { model, messages: this.#messages(prompt), ...sampling() };
    const answer = new Answer(model);
    this.#turns.push({ prompt, answer });
    this.#regenerate.remove();
    byId("turns").append(answer.node);
    byId("scroller").scrollTop = byId("scroller").scrollHeight;
    byId("announcer").textContent = "";
    byId("prompt").focus();
    showStop(true);
    await answer.fetch(body, this.#draw);
    if (answer !== this.#answer) return;
    this.#keepingToEnd(() => {
      answer.draw();
      answer.actions.append(this.#regenerate);
    });
    byId("announcer").textContent = answer.content;
    showStop(false);
  }

  /** A turn with no answer is left out, since many templates insist that the roles alternate. */
  #messages(prompt) {
    const system = byId("system").value.trim();
    const messages = system ? [{ role: "system", content: system }] : [];
    for (const turn of this.#turns.filter(({ answer }) => answer.content)) {
      messages.push({ role: "user", content: turn.prompt });
      messages.push({ role: "assistant", content: turn.answer.content });
    }
    return [...messages, { role: "user", content: prompt }];
  }

  #clear() {
    this.#answer?.stop();
    this.#turns = [];
    byId("turns").replaceChildren();
    byId("announcer").textContent = "";
    byId("welcome").hidden = false;
    showStop(false);
    byId("prompt").focus();
  }

  /** Follows a growing answer, unless the reader has scrolled away from it. */
  #keepingToEnd(change) {
    const scroller = byId("scroller");
    const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
    change();
    if (atEnd) scroller.scrollTop = scroller.scrollHeight;
  }
}

function showStop(streaming) {
  if (document.activeElement === byId("stop")) byId("prompt").focus();
  byId("stop").hidden = !streaming;
  byId("send").hidden = streaming;
}

function showSettings(shown) {
  byId("settings").hidden = !shown;
  byId("tune").setAttribute("aria-expanded", shown);
}

function settingsAreValid() {
  if (!byId("settings").checkValidity()) showSettings(true);
  return byId("settings").reportValidity();
}

function sampling() {
  const given = [...new FormData(byId("settings"))].filter(([, value]) => value !== "");
  return Object.fromEntries(given.map(([name, value]) => [name, Number(value)]));
}

async function listModels() {
  try {
    const { data } = await (await call("v1/models")).json();
    byId("model").replaceChildren(...data.map(({ id }) => new Option(id, id)));
    if (data.length > 1) await dropEmbeddingModel();
    byId("trouble").hidden = true;
  } catch (error) {
    byId("trouble").textContent = `The models cannot be listed. ${error.message}`;
    byId("trouble").hidden = false;
    setTimeout(listModels, RETRY_MS);
  }
}

async function dropEmbeddingModel() {
  const { deployments } = await (await call("engine/snapshot")).json();
  const embedder = deployments.find(({ kind }) => kind === "embedder");
  [...byId("model").options].find(({ value }) => value === embedder?.model)?.remove();
}
