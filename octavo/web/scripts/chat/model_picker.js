// The model picker: lists the server's chat models, and keeps the user's choice across a reload.

import { call } from "../lib/api.js";
import { byId } from "../lib/dom.js";
import { loadText, save } from "../lib/storage.js";

const RETRY_MS = 3000;

export class ModelPicker {
  #select = byId("model");
  #picked = loadText("model");
  #retry;

  constructor() {
    this.#select.addEventListener("change", () => save("model", (this.#picked = this.#select.value)));
    this.refresh();
  }

  get value() {
    return this.#select.value || this.#picked;
  }

  /** Lists the models, and tries again until that works. */
  async refresh() {
    try {
      const names = await chatModels();
      this.#select.replaceChildren(...names.map((name) => new Option(name, name)));
      if (names.includes(this.#picked)) this.#select.value = this.#picked;
      byId("trouble").textContent = "";
    } catch (error) {
      byId("trouble").textContent = `The models cannot be listed. ${error.message}`;
      clearTimeout(this.#retry);
      this.#retry = setTimeout(() => this.refresh(), RETRY_MS);
    }
  }
}

async function chatModels() {
  const { data } = await (await call("v1/models")).json();
  const embedding = data.length > 1 ? await embeddingModel() : undefined;
  return data.map(({ id }) => id).filter((id) => id !== embedding);
}

/** Only the engine's snapshot says which model embeds. The chat must work for a key that may not read it. */
async function embeddingModel() {
  try {
    const { deployments } = await (await call("engine/snapshot")).json();
    return deployments.find(({ kind }) => kind === "embedder")?.model;
  } catch {
    return undefined;
  }
}
