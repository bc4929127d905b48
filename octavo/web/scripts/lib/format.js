// Formats numbers, durations and ids for display.

const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const SHORT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const whole = (number) => WHOLE.format(number);
export const short = (number) => (number < 1000 ? whole(number) : SHORT.format(number));
export const percent = (share) => `${Math.round(100 * share)}%`;
export const plural = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
export const clamp = (number, min, max) => Math.max(min, Math.min(number, max));
export const shortId = (id) => id.slice(-6) || "?";

/** Joins the facts into one line, and leaves out any that is false, 0 or empty. */
export const joinFacts = (...facts) => facts.filter(Boolean).join(" · ");

export function duration(seconds) {
  if (seconds < 0.01) return `${(1000 * seconds).toFixed(1)} ms`;
  if (seconds < 1) return `${Math.round(1000 * seconds)} ms`;
  return `${seconds < 100 ? seconds.toFixed(1) : short(seconds)} s`;
}

export function minutes(seconds) {
  return `${Math.floor(seconds / 60)}:${String(Math.floor(seconds % 60)).padStart(2, "0")}`;
}

export const timeOfDay = (timestamp) => new Date(1000 * timestamp).toLocaleTimeString("en-GB");

/** Formats numbers as ranges: [0, 1, 2, 7] is "0–2, 7". */
export function runs(numbers, max = 12) {
  const found = [];
  for (const number of numbers) {
    if (found.at(-1)?.last === number - 1) found.at(-1).last = number;
    else if (found.push({ first: number, last: number }) > max) break;
  }
  const format = ({ first, last }) => (first === last ? first : `${first}–${last}`);
  return found.map((run, index) => (index < max ? format(run) : "…")).join(", ");
}
