// One generator's card: its KV block pool, and its running and waiting sequences.

import { KeyedList, el, setText, withAttributes } from "../lib/dom.js";
import { plural, short, shortId, whole } from "../lib/format.js";
import { BlockPool } from "./block_pool.js";

const MAX_ROWS = 64;

export class GeneratorCard {
  #pool = new BlockPool();
  #title = el("h2");
  #facts = el("p.muted");
  #running = new Queue("Running", (id) => this.#pool.follow(id));
  #waiting = new Queue("Waiting");
  #drawn = null;

  constructor() {
    const parts = [this.#pool.node, this.#running.node, this.#waiting.node];
    this.node = el("section.card.generator", el("header", this.#title, this.#facts), ...parts);
  }

  /** `display` is `{width, version, textOf}`. Its version changes with the width or the theme. */
  update(generator, display) {
    const { model, deployment, replica, device, backend, step, preemptions } = generator;
    const { running, waiting, waiting_count, max_num_seqs, serial } = generator;
    if (this.#drawn === `${serial} ${display.version}`) return;
    this.#drawn = `${serial} ${display.version}`;
    setText(this.#title, model || deployment);
    const facts = [`${deployment} ${replica}`, device, backend, `step ${whole(step)}`];
    if (preemptions) facts.push(plural(preemptions, "preemption"));
    setText(this.#facts, facts.join(" · "));
    this.#pool.show(generator, display.width);
    const places = `${whole(running.length)} of ${whole(max_num_seqs)}`;
    this.#running.show(running, running.length, places, display.textOf);
    this.#waiting.show(waiting, waiting_count, whole(waiting_count), display.textOf);
  }
}

class Queue {
  #count = el("span");
  #more = el("p.muted");

  /** `follow(id)` is told which sequence the reader points at. Those that wait hold no blocks. */
  constructor(title, follow) {
    const list = withAttributes(el("ol.sequences"), { "aria-label": title });
    this.rows = new KeyedList(list, ({ id }) => id, ({ id }) => new Row(id, follow));
    this.node = el("div.queue", el("h3", title, " ", this.#count), list, this.#more);
  }

  show(sequences, count, words, textOf) {
    const shown = sequences.slice(0, MAX_ROWS);
    const longest = Math.max(1, ...shown.map((it) => it.prompt_tokens + it.generated_tokens));
    this.rows.show(shown, longest, textOf);
    setText(this.#count, words);
    this.#more.hidden = count <= shown.length;
    setText(this.#more, `and ${whole(count - shown.length)} more`);
  }
}

class Row {
  #name = el("span.chip");
  #parts = ["cached", "read", "unread", "generated"].map((part) => el(`i.${part}`));
  #tokens = el("span.figure");
  #text = el("bdi");

  constructor(id, follow) {
    const text = el("span.stream", this.#text);
    this.node = el("li", this.#name, el("span.bar", ...this.#parts), this.#tokens, text);
    this.running = Boolean(follow);
    if (!follow) return;
    this.node.tabIndex = 0;
    for (const type of ["pointerenter", "focus"]) this.node.addEventListener(type, () => follow(id));
    this.node.addEventListener("blur", () => follow(null));
    this.node.addEventListener("pointerleave", () => this.node.matches(":focus") || follow(null));
  }

  update(sequence, longest, textOf) {
    const { request, prompt_tokens: prompt, generated_tokens: generated, preemptions } = sequence;
    const read = Math.min(sequence.computed_tokens, prompt);
    const cached = Math.min(sequence.cached_tokens, read);
    [cached, read - cached, prompt - read, generated].forEach((tokens, i) => {
      this.#parts[i].style.width = `${((100 * tokens) / longest).toFixed(1)}%`;
    });
    const { text, own } = textOf(request);
    setText(this.#name, own ? "you" : shortId(request));
    this.#name.classList.toggle("own", own);
    const progress = this.running && read < prompt ? `${short(read)} of ${short(prompt)}` : short(prompt);
    setText(this.#tokens, `${progress} in · ${short(generated)} out`);
    const notes = [
      this.running && (read < prompt ? "reading the prompt" : "generating"),
      cached && `${short(cached)} from the cache`,
      preemptions && plural(preemptions, "preemption"),
    ];
    setText(this.#text, text?.slice(-120) || notes.filter(Boolean).join(" · "));
    this.#text.classList.toggle("muted", !text);
  }
}
