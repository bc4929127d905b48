// One answer of the chat: reads its stream, times it and shows it.

import { call } from "./api.js";
import { copyButton, el, setText, withAttributes } from "./dom.js";
import { duration, percent, plural, whole } from "./format.js";
import { parseOrNull, readLines } from "./lines.js";
import { Markdown } from "./markdown.js";

const STREAMED = {
  stream: true,
  stream_options: { include_usage: true, continuous_usage_stats: true },
};

export class Answer {
  request = null; // as the engine's events name it
  content = "";
  reasoning = "";
  error = null;
  streaming = true;
  #usage = null;
  #ending = null;
  #first = null; // each {seconds, tokens}, of the first and the last chunk that brought a token
  #last = null;
  #stopper = new AbortController();

  #body = new Markdown();
  #thought = el("p");
  #thoughts = el("details.thoughts", el("summary", "Reasoning"), this.#thought);
  #trouble = withAttributes(el("p.error"), { role: "alert" });
  #figures = el("span.figures");
  actions = el("span.actions", copyButton(() => this.content));

  constructor(model) {
    const footer = el("footer", this.#figures, this.actions);
    const parts = [el("header", model), this.#thoughts, this.#body.node, this.#trouble, footer];
    this.node = el("article.answer", ...parts);
    this.draw();
  }

  stop() {
    this.#stopper.abort();
  }

  async fetch(body, changed) {
    const { signal } = this.#stopper;
    const started = performance.now();
    let response;
    try {
      response = await call("v1/chat/completions", { body: { ...body, ...STREAMED }, signal });
      for await (const line of readLines(response.body)) {
        const chunk = line.startsWith("data:") && parseOrNull(line.slice(5));
        if (chunk) this.#take(chunk, (performance.now() - started) / 1000);
        changed();
      }
    } catch (error) {
      if (!response && !signal.aborted) this.error = error.message;
    }
    if (signal.aborted) this.#ending ??= "stopped";
    if (!this.#ending) this.error ??= "The connection was lost before the answer ended.";
    this.streaming = false;
  }

  #take({ id, choices, usage, error }, seconds) {
    if (error) this.error = error.message;
    this.request ??= id?.slice(id.indexOf("-") + 1);
    this.content += choices?.[0]?.delta?.content ?? "";
    this.reasoning += choices?.[0]?.delta?.reasoning_content ?? "";
    this.#ending ??= choices?.[0]?.finish_reason;
    this.#usage = usage ?? this.#usage;
    const tokens = this.#usage?.completion_tokens ?? 0;
    if (tokens > (this.#last?.tokens ?? 0)) this.#last = { seconds, tokens };
    this.#first ??= this.#last;
  }

  draw() {
    this.node.setAttribute("aria-busy", this.streaming);
    this.#body.show(this.content);
    this.#thoughts.hidden = !this.reasoning.trim();
    setText(this.#thought, this.reasoning.trim());
    this.#trouble.hidden = !this.error;
    setText(this.#trouble, this.error ?? "");
    setText(this.#figures, this.#describe().filter(Boolean).join(" · "));
  }

  #describe() {
    const [first, last] = [this.#first, this.#last];
    const ending = { stopped: "Stopped", length: "Cut at the token limit" }[this.#ending];
    if (!first) return [ending];
    const span = last.seconds - first.seconds;
    const cached = this.#usage.prompt_tokens_details?.cached_tokens;
    return [
      ending,
      `first token ${duration(first.seconds)}`,
      span > 0 && `${whole((last.tokens - first.tokens) / span)} tokens/s`,
      plural(last.tokens, "token"),
      cached && `${percent(cached / this.#usage.prompt_tokens)} of the prompt cached`,
    ];
  }
}
