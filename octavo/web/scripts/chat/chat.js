// The Chat view: turns what the user does into requests, and draws and saves the conversation.

import { byId, keyedList, oncePerFrame } from "../lib/dom.js";
import { beforeLeaving, load, save } from "../lib/storage.js";
import { Answer } from "./answer.js";
import { Autoscroll } from "./autoscroll.js";
import { Composer } from "./composer.js";
import { ModelPicker } from "./model_picker.js";
import { Settings } from "./settings.js";
import { Turn, messagesOf } from "./turn.js";
import { turnView } from "./turn_view.js";

export class Chat {
  #turns = Turn.restoreAll(load("chat"));
  #previous = Turn.restoreAll(load("previous chat")); // what New chat put aside
  #settings = new Settings();
  #models = new ModelPicker();
  #composer = new Composer((text, images) => this.#ask(text, images), () => this.#latest?.stop());
  #autoscroll = new Autoscroll(byId("scroller"));
  #showTurns;

  constructor() {
    const actions = {
      answerAgain: () => this.#canSend() && this.#answer(this.#turns.at(-1)),
      edit: (turn) => this.#edit(turn),
      changed: () => this.#changed(),
    };
    this.#showTurns = keyedList(byId("turns"), (turn) => turn, (turn) => turnView(turn, actions));
    byId("clear").addEventListener("click", () => this.#switchTo([]));
    byId("previous").addEventListener("click", () => this.#switchTo(this.#previous));
    for (const example of byId("welcome").querySelectorAll("button")) {
      example.addEventListener("click", () => this.#ask(example.textContent));
    }
    beforeLeaving(() => this.#save());
    this.#draw();
  }

  /** Returns a request's answer so far, or undefined if this page did not send the request. */
  textOf(request) {
    const answer = request && this.#turns.flatMap((it) => it.answers).find((it) => it.request === request);
    return answer ? answer.reasoning + answer.content : undefined;
  }

  get #latest() {
    return this.#turns.at(-1)?.latest;
  }

  #canSend() {
    return !this.#latest?.streaming && this.#settings.validate();
  }

  #ask(prompt, images = []) {
    if (!(prompt.trim() || images.length) || !this.#canSend()) return false;
    this.#turns.push(new Turn(prompt, images));
    this.#answer(this.#turns.at(-1));
    return true;
  }

  async #answer(turn) {
    const model = this.#models.value;
    const answer = new Answer(model);
    turn.begin(answer);
    this.#showEnd();
    const body = { model, ...this.#settings.request(messagesOf(this.#turns)) };
    await answer.fetch(body, oncePerFrame(() => this.#draw()));
    turn.settle();
    this.#changed();
    if (answer === this.#turns.at(-1)?.shown) byId("announcer").textContent = answer.content;
    // The server may have been restarted with other models.
    if (answer.model !== model || answer.status === 404) this.#models.refresh();
  }

  /** Moves a message that has no answer back to the message box. */
  #edit(turn) {
    this.#composer.prepend(turn.prompt, turn.images);
    this.#turns = this.#turns.filter((other) => other !== turn);
    this.#changed();
  }

  /** Shows another conversation, and puts this one aside unless it is empty. */
  #switchTo(turns) {
    this.#latest?.stop();
    if (this.#turns.length || turns.length) [this.#previous, this.#turns] = [this.#turns, turns];
    this.#showEnd();
  }

  /** Draws and saves the conversation, scrolls to its end, and focuses the message box. */
  #showEnd() {
    byId("announcer").textContent = "";
    this.#composer.focus();
    this.#changed();
    this.#autoscroll.toEnd();
  }

  #changed() {
    this.#draw();
    this.#save();
  }

  #draw() {
    this.#autoscroll.around(() => {
      this.#showTurns(this.#turns, this.#turns.at(-1));
      byId("welcome").hidden = this.#turns.length > 0;
      byId("previous").hidden = this.#previous.length === 0;
      this.#composer.busy = Boolean(this.#latest?.streaming);
    });
  }

  #save() {
    save("chat", this.#turns);
    save("previous chat", this.#previous);
  }
}
