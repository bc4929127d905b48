// Shows the Markdown that models write. HTML in it is text, and an image is a link.

import { el, patch } from "../lib/dom.js";
import { splitBlocks } from "./blocks.js";

/** Shows a growing text. It changes the DOM in place, so a selection outlives the next token. */
export class Markdown {
  node = el("div.markdown");
  #text = "";
  #sources = []; // of each child of the node

  show(text) {
    if (text === this.#text) return;
    const blocks = splitBlocks(text.split(/\r\n?|\n/));
    const sources = blocks.map(({ lines }) => lines.join("\n"));
    while (this.node.children.length > blocks.length) this.node.lastChild.remove();
    blocks.forEach(({ build, lines }, index) => {
      if (sources[index] === this.#sources[index]) return;
      const shown = this.node.children[index];
      if (shown) patch(shown, build(lines, 0));
      else this.node.append(build(lines, 0));
    });
    [this.#text, this.#sources] = [text, sources];
  }
}
