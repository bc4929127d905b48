// Builds the Markdown inside a block: code spans, links and emphasis. Maths stays as it was written.

import { el, withAttributes } from "../lib/dom.js";
import { canOpen, markWidth } from "./emphasis.js";

const MAX_OPEN_MARKS = 16;
const MAX_EMPHASIS_LENGTH = 4000;
const anyOf = (...patterns) => new RegExp(patterns.map(({ source }) => source).join("|"), "gs");

// Every repeat that searches for an end has a bound, so a mark that never closes costs little.
const CODE = /(?<!`)(?<ticks>`{1,9})(?<code>[^`].{0,3999}?)(?<!`)\k<ticks>(?!`)/;
const MATHS = anyOf(
  /\\\(.{1,2000}?\\\)/,
  /\\\[.{1,2000}?\\\]/,
  /\$\$[^`]{1,2000}?\$\$/,
  /\$(?!\s)[^$`\n]{1,500}(?<!\s)\$(?!\w)/, // not "$5 or $6"
);
const TOKEN = anyOf(
  CODE,
  MATHS,
  /(?<!\w)__[^\W_]\w{0,99}?__(?![^\W_])/, // a name such as __init__
  /\\(?<escaped>[*_`])/,
  /!?\[(?<label>(?:[^[\]]|\[[^[\]]{0,99}\]){0,300})\]\((?<target>(?:[^\s()]|\([^\s()]{0,99}\)){1,2000})(?: "(?<title>[^"]{0,300})")?\)/,
  /(?<url>https?:\/\/(?:[^\s<>"`()\u3000-\u303f\uff00-\uff20]|\([^\s()]{0,99}\)){1,2000}(?<![.,;:!?'*~\]]))/,
  /(?<run>\*+|_+|~+)/,
);
const CELL_TOKEN = anyOf(CODE, MATHS, /\\?\|/, /[\w ]+|./); // every character is in some token
const PATH_OR_PATTERN = /[A-Za-z]:\\|\\[^*_`]|\\\*\.\w/;

/** Returns the nodes of a text. `linked` says that it is a link's label, which holds no other link. */
export function inline(text, linked = false) {
  const parts = []; // strings and elements
  const openers = []; // each {mark, length, end, part}: `end` is in `text`, and `part` in `parts`
  let done = 0;
  for (const match of text.matchAll(TOKEN)) {
    parts.push(text.slice(done, match.index));
    done = match.index + match[0].length;
    if (match.groups.run) takeRun(text, match, parts, openers);
    else parts.push(span(text, match, linked));
  }
  parts.push(text.slice(done));
  return fill(new DocumentFragment(), parts);
}

/** Splits a table's row at the pipes outside code and maths. The last of `count` cells takes the rest. */
export function splitCells(line, count = Infinity) {
  const row = line.trim().replace(/^\||(?<!\\)\|$/g, "");
  const cells = [""];
  for (const { 0: source, groups } of row.matchAll(CELL_TOKEN)) {
    const unescapes = groups.code || source === "\\|"; // in maths, \| is a norm
    if (source === "|" && cells.length < count) cells.push("");
    else cells[cells.length - 1] += unescapes ? source.replaceAll("\\|", "|") : source;
  }
  return cells;
}

/** Closes what emphasis a run of `*`, `_` or `~` can. The rest of it is text, and may open more. */
function takeRun(text, { 0: run, index }, parts, openers) {
  const [mark, end] = [run[0], index + run.length];
  let length = run.length;
  for (let at = openers.length - 1; at >= 0 && length; at--) {
    const opener = openers[at];
    if (opener.mark !== mark || index - opener.end > MAX_EMPHASIS_LENGTH) continue;
    const [content, after] = [text.slice(opener.end, index), text.slice(end, end + 2)];
    for (let width; (width = markWidth(mark, opener.length, length, content, after)); ) {
      const tag = mark === "~" ? "del" : width === 2 ? "strong" : "em";
      const node = fill(el(tag), parts.splice(opener.part + 1));
      [opener.length, length] = [opener.length - width, length - width];
      parts[opener.part] = mark.repeat(opener.length);
      parts.push(node);
      openers.length = opener.length ? at + 1 : at;
    }
  }
  parts.push(mark.repeat(length));
  const [before, after] = [text.slice(Math.max(index - 2, 0), index), text.slice(end, end + 2)];
  if (length < run.length || !canOpen(run, before, after)) return;
  if (openers.push({ mark, length, end, part: parts.length - 1 }) > MAX_OPEN_MARKS) openers.shift();
}

function span(text, { 0: source, index, groups }, linked) {
  const { code, escaped, url, label, target, title } = groups;
  if (code) return el("code", /^ .*[^ ].* $/s.test(code) ? code.slice(1, -1) : code);
  if (escaped) return PATH_OR_PATTERN.test(wordAt(text, index)) ? source : escaped;
  if (linked) return source;
  if (url) return link(url, url);
  if (!/^(https?:\/\/|mailto:)/i.test(target ?? "")) return source;
  return link(target, label.trim() ? inline(label, true) : target, title);
}

/** The text between the spaces around a position, up to 100 characters each way. */
function wordAt(text, index) {
  const start = text.slice(Math.max(index - 100, 0), index).split(/\s/).at(-1);
  return start + text.slice(index, index + 100).split(/\s/, 1)[0];
}

function link(href, label, title) {
  const attributes = { href, target: "_blank", rel: "noopener noreferrer" };
  return withAttributes(el("a", label), { ...attributes, title: title ? `${href}\n${title}` : href });
}

/** Appends the parts, with adjacent strings as one text node. */
function fill(parent, parts) {
  for (const part of parts) {
    if (typeof part === "string" && parent.lastChild instanceof Text) parent.lastChild.appendData(part);
    else if (part) parent.append(part);
  }
  return parent;
}
