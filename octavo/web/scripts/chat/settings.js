// The form with the system prompt and the sampling parameters. Its values survive a reload.

import { asRecord, asText } from "../lib/coerce.js";
import { byId } from "../lib/dom.js";
import { load, save } from "../lib/storage.js";

const valuesOf = (form) => Object.fromEntries(new FormData(form));

export class Settings {
  #form = byId("settings");

  constructor() {
    const saved = asRecord(load("settings"));
    for (const field of this.#form.elements) field.value = asText(saved[field.name], Infinity);
    this.#form.addEventListener("input", () => save("settings", valuesOf(this.#form)));
    byId("tune").addEventListener("click", () => this.#show(this.#form.hidden));
  }

  /** Tells whether every value is valid, and points at the first that is not. */
  validate() {
    if (!this.#form.checkValidity()) this.#show(true);
    return this.#form.reportValidity();
  }

  /** The fields of a chat request with these messages. An empty setting is left to the server. */
  request(messages) {
    const { system, ...sampling } = valuesOf(this.#form);
    const given = Object.entries(sampling).filter(([, value]) => value !== "");
    return {
      messages: system.trim() ? [{ role: "system", content: system.trim() }, ...messages] : messages,
      ...Object.fromEntries(given.map(([name, value]) => [name, Number(value)])),
    };
  }

  #show(shown) {
    this.#form.hidden = !shown;
    byId("tune").setAttribute("aria-expanded", shown);
  }
}
