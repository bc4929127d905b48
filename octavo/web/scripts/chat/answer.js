// One attempt to answer a message: sends the request, reads its stream, and measures its TTFT and
// speed. It does not touch the DOM.

import { streamEvents } from "../lib/api.js";
import { asRecord, asText } from "../lib/coerce.js";
import { duration, joinFacts, percent, plural, whole } from "../lib/format.js";

const SILENCE_SECONDS = 12; // the server sends a comment every 5 s
const REFUSALS = [400, 413, 422]; // statuses that the same request would get again
const STREAMED = {
  stream: true,
  stream_options: { include_usage: true, continuous_usage_stats: true },
};
const ENDINGS = new Map([
  ["stopped", "Stopped"],
  ["length", "Cut at the token limit"],
  ["abort", "Aborted on the server"],
]);
const SAVED_TEXTS = ["request", "model", "content", "reasoning", "error", "figures"];

export class Answer {
  request = ""; // the request's id, as the engine's events give it
  content = "";
  reasoning = "";
  error = "";
  figures = ""; // how it ended, and how fast it came
  streaming = true;
  silent = false; // not even a keep-alive comment has come lately
  refused = false; // the server rejected the request itself, so a retry is useless
  status = 0; // of the HTTP response, if that was an error
  #usage = null;
  #ending = null;
  #first = null; // each {seconds, tokens}, of the first and the last chunk that brought a token
  #last = null;
  #aborter = new AbortController();

  /** `model` is the name asked for, until the stream says which model answers. */
  constructor(model) {
    this.model = model;
  }

  /** Rebuilds an answer from its JSON. One that was streaming has lost its connection. */
  static restore(value) {
    const [saved, answer] = [asRecord(value), new Answer("")];
    for (const name of SAVED_TEXTS) answer[name] = asText(saved[name], Infinity);
    if (saved.streaming) answer.error = "The page was reloaded before the answer ended.";
    return Object.assign(answer, { streaming: false, refused: saved.refused === true });
  }

  get hasContent() {
    return /\S/.test(this.content);
  }

  get hasText() {
    return this.hasContent || /\S/.test(this.reasoning);
  }

  stop() {
    this.#aborter.abort();
  }

  /** Sends the request and reads the stream to its end. It never throws: see `error`. */
  async fetch(body, changed) {
    const { signal } = this.#aborter;
    const started = performance.now();
    const onSilence = () => {
      this.silent = true;
      changed();
    };
    const options = { body: { ...body, ...STREAMED }, signal, silenceSeconds: SILENCE_SECONDS, onSilence };
    try {
      for await (const chunk of streamEvents("v1/chat/completions", options)) {
        this.silent = false;
        if (chunk) this.#take(chunk, (performance.now() - started) / 1000);
        changed();
        if (this.error) break;
      }
    } catch (error) {
      // An error without a status broke a stream that had begun, which is reported below.
      if ("status" in error && !signal.aborted) this.error = error.message;
      this.status = error.status ?? 0;
      this.refused = REFUSALS.includes(this.status);
    }
    if (signal.aborted) this.#ending ??= "stopped";
    if (!this.#ending) this.error ||= "The connection was lost before the answer ended.";
    Object.assign(this, { figures: this.#describe(), streaming: false, silent: false });
  }

  #take({ id, model, choices, usage, error }, seconds) {
    if (error) {
      this.error = asText(error.message, Infinity) || "The server failed before the answer ended.";
      this.refused = !this.hasText && error.code === "context_length_exceeded";
    }
    this.request ||= asText(id).replace(/^\w+-/, "");
    this.model = asText(model, Infinity) || this.model;
    this.content += choices?.[0]?.delta?.content ?? "";
    this.reasoning += choices?.[0]?.delta?.reasoning_content ?? "";
    this.#ending ??= choices?.[0]?.finish_reason;
    this.#usage = usage ?? this.#usage;
    const tokens = this.#usage?.completion_tokens ?? 0;
    if (tokens > (this.#last?.tokens ?? 0)) this.#last = { seconds, tokens };
    this.#first ??= this.#last;
    this.figures = this.#describe();
  }

  #describe() {
    const [first, last, ending] = [this.#first, this.#last, ENDINGS.get(this.#ending)];
    if (!first) return ending ?? "";
    const span = last.seconds - first.seconds;
    const cached = this.#usage.prompt_tokens_details?.cached_tokens;
    return joinFacts(
      ending,
      `first token ${duration(first.seconds)}`,
      span > 0 && `${whole((last.tokens - first.tokens) / span)} tokens/s`,
      plural(last.tokens, "token"),
      cached && `${percent(cached / this.#usage.prompt_tokens)} of the prompt cached`,
    );
  }
}
