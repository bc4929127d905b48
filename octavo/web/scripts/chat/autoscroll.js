// Keeps the end of the conversation in sight, unless the reader has scrolled up or selected text.

import { beforeLeaving, load, save } from "../lib/storage.js";

const SLACK = 2; // pixels: scrollTop is fractional, and the heights are rounded

export class Autoscroll {
  #scroller;
  #following = true;
  #top = 0; // where the last change left it
  #saved = load("scroll"); // where the reader was before a reload, if not at the end

  constructor(scroller) {
    this.#scroller = scroller;
    new ResizeObserver(() => this.around(() => {})).observe(scroller);
    beforeLeaving(() => {
      this.#checkPosition();
      save("scroll", this.#saved ?? (this.#following ? null : this.#top));
    });
  }

  /** Runs `change`, and then scrolls to the end if the reader was following it. */
  around(change) {
    this.#checkPosition();
    change();
    const scroller = this.#scroller;
    if (!scroller.clientHeight) return; // the view is hidden
    if (typeof this.#saved === "number") [scroller.scrollTop, this.#following] = [this.#saved, false];
    if (this.#following) scroller.scrollTop = scroller.scrollHeight;
    [this.#top, this.#saved] = [scroller.scrollTop, null];
  }

  toEnd() {
    this.#scroller.scrollTop = this.#scroller.scrollHeight;
    [this.#top, this.#following] = [this.#scroller.scrollTop, true];
  }

  #checkPosition() {
    const { scrollTop, scrollHeight, clientHeight } = this.#scroller;
    if (!clientHeight) return;
    const selection = getSelection();
    if (!selection.isCollapsed && this.#scroller.contains(selection.anchorNode)) this.#following = false;
    else if (scrollHeight - scrollTop - clientHeight <= SLACK) this.#following = true;
    else if (scrollTop < this.#top) this.#following = false;
    this.#top = scrollTop;
  }
}
