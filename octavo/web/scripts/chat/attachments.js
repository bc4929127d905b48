// The images that go with the next message: pasted, dropped or picked. They survive a reload.

import { asList } from "../lib/coerce.js";
import { button, byId, el, withAttributes } from "../lib/dom.js";
import { load, save } from "../lib/storage.js";

const TYPES = ["image/png", "image/jpeg", "image/webp", "image/gif"];
// A larger file is scaled down, since each turn sends it again and the tab's storage is small.
const MAX_BYTES = 1 << 20;
const MAX_SIDE = 2048;

/** Keeps the `data:` URLs of images among saved values. */
export const asImages = (saved) => asList(saved).filter((url) => /^data:image\//.test(url));

export const thumbnail = (url) => withAttributes(el("img.thumbnail"), { src: url, alt: "Attached image" });

export class Attachments {
  images = [];

  constructor() {
    const picker = byId("image-files");
    byId("attach").addEventListener("click", () => picker.click());
    picker.addEventListener("change", () => {
      this.#addAll([...picker.files]);
      picker.value = "";
    });
    byId("chat").addEventListener("paste", (event) => {
      // A spreadsheet copies its cells as text and as an image, and the text is what is meant.
      if (!event.clipboardData.getData("text/plain")) this.#take(event, event.clipboardData);
    });
    byId("chat").addEventListener("drop", (event) => this.#take(event, event.dataTransfer));
    byId("chat").addEventListener("dragover", (event) => {
      if (event.dataTransfer.types.includes("Files")) event.preventDefault();
    });
    this.set(asImages(load("draft images")));
  }

  set(images) {
    this.images = images;
    save("draft images", images);
    const views = images.map((url, index) => {
      const remove = button("×", () => this.set(images.filter((_, other) => other !== index)));
      return el("span", thumbnail(url), withAttributes(remove, { "aria-label": "Remove the image" }));
    });
    byId("attachments").replaceChildren(...views);
  }

  #take(event, { files }) {
    if (!files.length) return;
    event.preventDefault();
    this.#addAll([...files]);
  }

  async #addAll(files) {
    byId("bad-image").textContent = "";
    for (const file of files) {
      try {
        const url = await dataUrlOf(file);
        this.set([...this.images, url]);
      } catch {
        byId("bad-image").textContent = `${file.name} is not an image that this browser can read.`;
      }
    }
  }
}

async function dataUrlOf(file) {
  const bitmap = await createImageBitmap(file);
  if (file.size <= MAX_BYTES && TYPES.includes(file.type)) {
    const reader = new FileReader();
    reader.readAsDataURL(file);
    return new Promise((resolve, reject) => {
      reader.addEventListener("load", () => resolve(reader.result));
      reader.addEventListener("error", reject);
    });
  }
  const scale = Math.min(1, MAX_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const context = withAttributes(el("canvas"), { width, height }).getContext("2d");
  context.fillStyle = "white";
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return context.canvas.toDataURL("image/jpeg", 0.9);
}
