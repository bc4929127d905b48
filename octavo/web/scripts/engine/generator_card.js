// One generator's card: its KV block pool, and its running and waiting sequences.

import { el, keyedList, setText, withAttributes } from "../lib/dom.js";
import { joinFacts, plural, short, shortId, whole } from "../lib/format.js";
import { BlockPool } from "./block_pool.js";

const MAX_ROWS = 64;

/** Returns `{node, update}`, as do `queue` and `row`. */
export function generatorCard() {
  const pool = new BlockPool();
  const title = el("h2");
  const subtitle = el("p.muted");
  const running = queue("Running", (id) => pool.follow(id));
  const waiting = queue("Waiting");
  const parts = [el("header", title, subtitle), pool.node, running.node, waiting.node];
  let drawn = null;
  let drawnTexts = null;

  /** The `version` of the display changes with its width or the theme, and `texts` with any answer. */
  function update(generator, { width, version, texts, textOf }) {
    const now = `${generator.serial} ${version}`;
    if (drawn !== now) drawHeaderAndPool(generator, width);
    if (drawn !== now || drawnTexts !== texts) drawQueues(generator, textOf);
    [drawn, drawnTexts] = [now, texts];
  }

  function drawHeaderAndPool(generator, width) {
    const { model, deployment, replica, device, backend, step, preemptions } = generator;
    setText(title, model || deployment);
    const facts = [`${deployment} ${replica}`, device, backend, `step ${whole(step)}`];
    if (preemptions) facts.push(plural(preemptions, "preemption"));
    setText(subtitle, facts.join(" · "));
    pool.show(generator, width);
  }

  function drawQueues(generator, textOf) {
    const places = `${whole(generator.running.length)} of ${whole(generator.max_num_seqs)}`;
    running.update(generator.running, generator.running.length, places, textOf);
    waiting.update(generator.waiting, generator.waiting_count, whole(generator.waiting_count), textOf);
  }

  return { node: el("section.card.generator", ...parts), update };
}

/** `follow(id)` is told which sequence the reader points at. Those that wait hold no blocks. */
function queue(title, follow) {
  const counter = el("span");
  const more = el("p.muted");
  const list = withAttributes(el("ol.sequences"), { "aria-label": title });
  const showRows = keyedList(list, ({ id }) => id, ({ id }) => row(id, follow));

  function update(sequences, count, words, textOf) {
    const shown = sequences.slice(0, MAX_ROWS);
    const longest = Math.max(1, ...shown.map((it) => it.prompt_tokens + it.generated_tokens));
    showRows(shown, longest, textOf);
    setText(counter, words);
    more.hidden = count <= shown.length;
    setText(more, `and ${whole(count - shown.length)} more`);
  }

  return { node: el("div.queue", el("h3", title, " ", counter), list, more), update };
}

function row(id, follow) {
  const running = Boolean(follow);
  const name = el("span.chip");
  const parts = ["cached", "prefill", "unread", "decode"].map((part) => el(`i.${part}`));
  const counts = el("span.figure");
  const words = el("bdi");
  const node = el("li", name, el("span.bar", ...parts), counts, el("span.stream", words));
  if (running) {
    node.tabIndex = 0;
    for (const type of ["pointerenter", "focus"]) node.addEventListener(type, () => follow(id));
    node.addEventListener("blur", () => follow(null));
    node.addEventListener("pointerleave", () => node.matches(":focus") || follow(null));
  }

  function update(sequence, longest, textOf) {
    const { request, prompt_tokens: prompt, generated_tokens: generated, preemptions } = sequence;
    const read = Math.min(sequence.computed_tokens, prompt);
    const cached = Math.min(sequence.cached_tokens, read);
    [cached, read - cached, prompt - read, generated].forEach((tokens, i) => {
      parts[i].style.width = `${((100 * tokens) / longest).toFixed(1)}%`;
    });
    const { text, own } = textOf(request);
    setText(name, own ? "you" : shortId(request));
    name.classList.toggle("own", own);
    const progress = running && read < prompt ? `${short(read)} of ${short(prompt)}` : short(prompt);
    setText(counts, `${progress} in · ${short(generated)} out`);
    const notes = joinFacts(
      running && (read < prompt ? "reading the prompt" : "generating"),
      cached && `${short(cached)} from the cache`,
      preemptions && plural(preemptions, "preemption"),
    );
    setText(words, text?.slice(-120) || notes);
    words.classList.toggle("muted", !text);
  }

  return { node, update };
}
