// Keeps the last minute's totals for the charts, second by second.

export const CHART_SECONDS = 60;

const NOTHING = { generated: 0, computed: 0, requests: 0, ttft: 0, prompt: 0, cached: 0 };

export class History {
  #seconds = new Map();

  /** A long step's tokens are spread over the seconds that it took. */
  addWork({ seconds, prompt_tokens, generated_tokens }, at) {
    const span = Math.min(Math.max(seconds, 0.001), CHART_SECONDS);
    for (let second = Math.floor(at - span); second < at; second++) {
      const share = (Math.min(second + 1, at) - Math.max(second, at - span)) / span;
      const totals = this.#totals(second);
      totals.generated += share * generated_tokens;
      totals.computed += share * prompt_tokens;
    }
  }

  addFinish({ seconds, prompt_tokens, cached_tokens }, at) {
    if (!seconds.first_token) return;
    const totals = this.#totals(Math.floor(at));
    totals.requests += 1;
    totals.ttft += seconds.first_token;
    totals.prompt += prompt_tokens;
    totals.cached += Math.min(cached_tokens, prompt_tokens);
  }

  /** Returns the totals of the minute that ends with the second `last`, oldest first. */
  upTo(last) {
    const totalsAt = (_, i) => this.#seconds.get(last - CHART_SECONDS + 1 + i) ?? NOTHING;
    return Array.from({ length: CHART_SECONDS }, totalsAt);
  }

  #totals(second) {
    if (!this.#seconds.has(second)) {
      this.#seconds.set(second, { ...NOTHING });
      for (const old of this.#seconds.keys()) {
        if (old < second - 2 * CHART_SECONDS) this.#seconds.delete(old);
      }
    }
    return this.#seconds.get(second);
  }
}
