// The conversation as data. A turn is one message from the user, with each version of its answer.

import { asCount, asList, asRecord, asText } from "../lib/coerce.js";
import { Answer } from "./answer.js";
import { asImages } from "./attachments.js";

export class Turn {
  answers = [];
  chosen = 0; // the index of the answer that is shown and sent
  failure = ""; // why the last regeneration did not replace it

  constructor(prompt, images) {
    this.prompt = prompt;
    this.images = images; // as `data:` URLs
  }

  /** Rebuilds the turns of a conversation from their JSON, and leaves out what is no turn. */
  static restoreAll(saved) {
    return asList(saved).map(asRecord).flatMap(({ prompt, images, answers, chosen, failure }) => {
      const turn = new Turn(asText(prompt, Infinity), asImages(images));
      turn.answers = asList(answers).map(Answer.restore);
      if (!(turn.prompt || turn.images.length) || !turn.answers.length) return [];
      turn.chosen = Math.min(Math.floor(asCount(chosen)), turn.answers.length - 1);
      turn.failure = asText(failure, Infinity);
      if (answers.at(-1)?.streaming) turn.settle();
      return [turn];
    });
  }

  get latest() {
    return this.answers.at(-1);
  }

  /** The answer on the screen. A new one takes the place of the old once it has some text. */
  get shown() {
    return this.latest.streaming && this.latest.hasText ? this.latest : this.answers[this.chosen];
  }

  begin(answer) {
    if (!this.latest?.hasText) this.answers.pop();
    this.answers.push(answer);
    this.failure = "";
  }

  /** Chooses between the answer that has just ended and the one that it was to replace. */
  settle() {
    const [earlier, latest] = [this.answers[this.chosen], this.latest];
    if (earlier === latest) return;
    const isWorse = !latest.hasContent || (latest.error && !earlier.error);
    if (latest.hasText && !(earlier.hasContent && isWorse)) return this.choose(this.answers.length - 1);
    if (!latest.hasText) this.answers.pop();
    this.failure = latest.error && `${latest.error} The earlier answer is kept.`;
  }

  choose(index) {
    this.chosen = index;
    this.failure = "";
  }
}

/**
 * The chat messages that ask for an answer to the last turn.
 * A message with no answer is joined to the next, since many templates insist that roles alternate.
 */
export function messagesOf(turns) {
  const messages = [];
  const add = (role, text, images = []) => {
    const last = messages.at(-1);
    if (last?.role !== role) messages.push({ role, text, images });
    else Object.assign(last, { text: `${last.text}\n\n${text}`, images: [...last.images, ...images] });
  };
  for (const { prompt, images, shown } of turns.slice(0, -1)) {
    if (!shown.refused) add("user", prompt, images);
    if (shown.hasContent) add("assistant", shown.content);
  }
  add("user", turns.at(-1).prompt, turns.at(-1).images);
  return messages.map(({ role, text, images }) => {
    const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
    return { role, content: parts.length ? [...parts, { type: "text", text }] : text };
  });
}
