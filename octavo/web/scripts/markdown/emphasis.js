// Decides whether `*`, `_` and `~` are emphasis or text.
//
// It is stricter than CommonMark, because models write code and maths outside code spans. Emphasis
// starts and ends at the edge of a word, and a mark in doubt stays in sight.

// Scripts in which no space marks the edge of an emphasised word.
const UNSPACED = /[\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Hangul}\p{sc=Thai}ー]/u.source;
const BEFORE_OPENER = new RegExp(`(?:^|[\\s([{"'*_~:>/-]|[^\\p{ASCII}\\p{L}\\p{N}]|${UNSPACED})$`, "u");
const AFTER_CLOSER = new RegExp(`^(?:$|[^\\p{L}\\p{N}]|${UNSPACED})`, "u");

/** Whether a run of marks may start emphasis, given the text just before and after it. */
export function canOpen(run, before, after) {
  if (!BEFORE_OPENER.test(before) || /^(?:$|[\s)\]},;]|=\s)/.test(after)) return false; // COUNT(*), x *= 2
  if (/["']$/.test(before) && after[0] === before.at(-1)) return false; // "*"
  return run.length > 1 || !(/^[./]/.test(after) || /[/:>]$/.test(before)); // *.py, /*, p->*q
}

/** How many marks of an opening and a closing run pair up around `content`: 0, 1 or 2. */
export function markWidth(mark, opening, closing, content, after) {
  const width = Math.min(opening, closing, 2);
  if (!width || opening + closing === 3) return 0; // *a** is no pair
  if (/\s$/.test(content)) return 0;
  if (width === 1 && !/[^\p{ASCII}]|[a-z\d`]/iu.test(content)) return 0; // *-*
  if (content.startsWith("/") && content.endsWith("/")) return 0; // **/src/**
  if (width === 2) return AFTER_CLOSER.test(after) || isBoldPrefix(mark, content, after) ? 2 : 0;
  if (mark === "~" || !AFTER_CLOSER.test(after)) return 0;
  if (mark === "_" && /[a-z\d]_+[a-z\d]/i.test(content)) return 0; // _snake_case_
  return /^[([]/.test(after) || isPointerCode(content) ? 0 : 1; // (*p)*(q)
}

/** As in **H**yper and **Note:**text. */
function isBoldPrefix(mark, content, after) {
  return mark === "*" && /^\p{L}+$|:$/u.test(content) && /^\p{L}/u.test(after);
}

/** As in `int *p = (T*) q` and `int *p, char* q`. */
function isPointerCode(content) {
  return /\([^()]*$|\s(?:void|char|int|float|double)$/.test(content.slice(-100));
}
