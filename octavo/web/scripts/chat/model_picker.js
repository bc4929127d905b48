// The model picker: lists the server's chat models, and keeps the user's choice across a reload.

import { call } from "../lib/api.js";
import { byId } from "../lib/dom.js";
import { loadText, save } from "../lib/storage.js";

const RETRY_MS = 3000;

export class ModelPicker {
  #select = byId("model");
  #picked = loadText("model");
  #retry;
  #models = [];

  constructor() {
    this.#select.addEventListener("change", () => {
      save("model", (this.#picked = this.#select.value));
      this.#offerImages();
    });
    this.refresh();
  }

  get value() {
    return this.#select.value || this.#picked;
  }

  /** Lists the models, and tries again until that works. */
  async refresh() {
    try {
      const { data } = await (await call("v1/models")).json();
      this.#models = data.filter(({ task = "generate" }) => task === "generate");
      const names = this.#models.map(({ id }) => id);
      this.#select.replaceChildren(...names.map((name) => new Option(name, name)));
      if (names.includes(this.#picked)) this.#select.value = this.#picked;
      this.#offerImages();
      byId("trouble").textContent = names.length ? "" : "This server has no chat model.";
    } catch (error) {
      byId("trouble").textContent = `The models cannot be listed. ${error.message}`;
      clearTimeout(this.#retry);
      this.#retry = setTimeout(() => this.refresh(), RETRY_MS);
    }
  }

  #offerImages() {
    const model = this.#models.find(({ id }) => id === this.value);
    byId("attach").hidden = !model?.input_modalities?.includes("image");
  }
}
