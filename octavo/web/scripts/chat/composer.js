// The message box, with its Send and Stop buttons. The draft survives a reload.

import { byId } from "../lib/dom.js";
import { loadText, save } from "../lib/storage.js";
import { Attachments } from "./attachments.js";

const IME_KEY_CODE = 229; // Safari ends the composition first, and marks the key only with this

export class Composer {
  #box = byId("prompt");
  #attachments = new Attachments();

  /** `send(text, images)` tells whether it took them. */
  constructor(send, stop) {
    this.#box.value = loadText("draft");
    this.#box.addEventListener("input", () => save("draft", this.#box.value));
    this.#box.addEventListener("keydown", (event) => {
      if (event.key !== "Enter" || event.shiftKey || isComposing(event)) return;
      event.preventDefault();
      byId("composer").requestSubmit();
    });
    byId("composer").addEventListener("submit", (event) => {
      event.preventDefault();
      if (!send(this.#box.value, this.#attachments.images)) return;
      this.#setDraft("");
      this.#attachments.set([]);
    });
    byId("stop").addEventListener("click", stop);
    byId("chat").addEventListener("keydown", (event) => {
      if (event.key === "Escape" && !isComposing(event)) stop();
    });
  }

  /** Shows Stop beside Send. In Send's place, it would catch the second half of a double-click. */
  set busy(streaming) {
    if (!streaming && document.activeElement === byId("stop")) this.focus();
    byId("stop").hidden = !streaming;
    byId("send").setAttribute("aria-disabled", streaming);
  }

  focus() {
    this.#box.focus();
  }

  /** Puts a text and its images into the box, ahead of what is already there. */
  prepend(text, images) {
    this.#attachments.set([...images, ...this.#attachments.images]);
    this.#setDraft([text, this.#box.value].filter(Boolean).join("\n\n"));
    this.focus();
  }

  #setDraft(text) {
    this.#box.value = text;
    save("draft", text);
  }
}

const isComposing = (event) => event.isComposing || event.keyCode === IME_KEY_CODE;
