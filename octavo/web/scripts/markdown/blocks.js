// Splits lines of Markdown into blocks (code, maths, lists, tables and so on) and builds each.

import { copyButton, el, withAttributes } from "../lib/dom.js";
import { inline, splitCells } from "./inline.js";

const MAX_DEPTH = 8;
const TAB_WIDTH = 4;
const CODE_INDENT = 4;
const FENCE = /^[ \t]*(`{3,}(?!.*`)|~{3,}(?!.*~))(.*)$/s;
const MATHS = /^ {0,3}(\$\$(?!.*\$\$)|\\\[(?!.*\\\])|\\begin\{[\w*]+\})/s;
const HEADING = /^ {0,3}(#{1,6})[ \t](.*)/s;
const RULE = /^ {0,3}([-*_])(?: ?\1){2,99} *$/;
const QUOTE = /^ {0,3}>(?: |$|(?=[\p{L}*]|> ))/u; // not ">= 5", nor Python's ">>>"
const ITEM = /^( {0,3})(?:([-*+])|(0|[1-9]\d{0,3})[.)])(?: {1,4}(?! )|[ \t])/;

/** Returns `{lines, build(lines, depth)}` for each block. */
export function splitBlocks(lines) {
  const blocks = [];
  for (let start = 0; start < lines.length; ) {
    if (isBlank(lines[start])) {
      start++;
      continue;
    }
    const [build, continues] = blockAt(lines, start);
    let end = start + 1;
    while (end < lines.length && continues(lines[end], end)) end++;
    blocks.push({ build, lines: lines.slice(start, end) });
    start = end;
  }
  return blocks;
}

/** How to build the block that starts there, and a test of whether each next line is part of it. */
function blockAt(lines, start) {
  const first = lines[start];
  const untilAfter = (isLast) => (_, i) => i - 1 === start || !isLast(lines[i - 1]);
  if (FENCE.test(first)) return [fencedCode, untilAfter((line) => closesFence(first, line))];
  if (indentOf(first) >= CODE_INDENT) {
    return [indentedCode, (line) => isBlank(line) || indentOf(line) >= CODE_INDENT];
  }
  if (MATHS.test(first)) {
    const closer = MATHS.exec(first)[1].replace("[", "]").replace("begin", "end");
    const isOpen = untilAfter((line) => line.includes(closer));
    return [maths, (line, i) => !isBlank(line) && isOpen(line, i)];
  }
  if (HEADING.test(first)) return [heading, () => false];
  if (RULE.test(first)) return [() => el("hr"), () => false];
  if (QUOTE.test(first)) return [quote, (line) => QUOTE.test(line)];
  if (ITEM.test(first)) {
    const reader = new ListReader(first);
    return [(_, depth) => list(reader.items, depth), (line) => reader.take(line)];
  }
  if (startsTable(lines, start)) return [table, (line) => line.includes("|") && !startsBlock(line)];
  return [paragraph, (line, i) => !isBlank(line) && !startsBlock(line) && !startsTable(lines, i)];
}

const isBlank = (line) => !line.trim();
const startsBlock = (line) => [FENCE, MATHS, HEADING, RULE, QUOTE, ITEM].some((it) => it.test(line));

function startsTable(lines, start) {
  const [head, rule = ""] = lines.slice(start, start + 2);
  return head.includes("|") && rule.includes("|") && rule.includes("-") && !/[^-:| ]/.test(rule);
}

function closesFence(opening, line) {
  const [, marks, rest] = FENCE.exec(line) ?? [];
  if (!marks?.startsWith(FENCE.exec(opening)[1])) return false;
  return isBlank(rest) && indentOf(line) < indentOf(opening) + CODE_INDENT;
}

/** Sorts the lines of one list into its items. */
class ListReader {
  items = []; // each {bullet, number, indent, width, lines}
  #fence = null; // {line, indent} of a code block that is open

  constructor(first) {
    this.#startItem(first);
  }

  /** Adds the line if it is part of the list, and tells whether it was. */
  take(line) {
    const item = this.items.at(-1);
    if (this.#fence || isBlank(line) || indentOf(line) >= item.indent + 2) {
      this.#addLine(line);
      return true;
    }
    const mark = ITEM.exec(line);
    if (!mark || mark[2] !== item.bullet || RULE.test(line)) return false;
    this.#startItem(line);
    return true;
  }

  #startItem(line) {
    const [{ length: width }, { length: indent }, bullet, number] = ITEM.exec(line);
    this.items.push({ bullet, number, indent, width, lines: [] });
    this.#addLine(" ".repeat(width) + line.slice(width));
  }

  #addLine(line) {
    const { lines, width } = this.items.at(-1);
    if (!this.#fence) {
      lines.push(dedent(line, width));
      if (FENCE.test(line)) this.#fence = { line, indent: Math.min(width, indentOf(line)) };
      return;
    }
    // Code that starts left of its fence was not indented for the list, and keeps all its spaces.
    if (!isBlank(line)) this.#fence.indent = Math.min(this.#fence.indent, indentOf(line));
    const closes = closesFence(this.#fence.line, line);
    lines.push(dedent(line, closes ? width : this.#fence.indent));
    if (closes) this.#fence = null;
  }
}

function list(items, depth) {
  const [{ bullet, number: start }] = items;
  const node = bullet ? el("ul") : withAttributes(el("ol"), { start });
  // The plus stays in sight, since it may be an operator or part of a diff.
  if (bullet === "+") node.dataset.marker = "plus";
  if (items.some(({ number }) => number >= 100)) node.dataset.marker = "wide";
  const countsItself = bullet || items.every(({ number }) => number === "1");
  for (const { lines, number } of items) {
    node.append(nest(withAttributes(el("li"), countsItself ? {} : { value: number }), lines, depth));
  }
  return node;
}

function fencedCode([first, ...lines]) {
  if (lines.length && closesFence(first, lines.at(-1))) lines.pop();
  return codeFigure(lines, indentOf(first), FENCE.exec(first)[2].trim());
}

function indentedCode(lines) {
  return codeFigure(lines.slice(0, lines.findLastIndex((line) => !isBlank(line)) + 1), CODE_INDENT, "");
}

function codeFigure(lines, indent, language) {
  const code = el("code", lines.map((line) => dedent(line, indent)).join("\n"));
  const caption = el("figcaption", el("span", language), copyButton(() => code.textContent));
  return el("figure.code", caption, withAttributes(el("pre", code), { tabindex: 0 }));
}

function maths(lines) {
  return el("p", lines.join("\n"));
}

function heading([line]) {
  const [, marks, text] = HEADING.exec(line);
  return el(`h${Math.min(marks.length + 2, 6)}`, inline(text));
}

function quote(lines, depth) {
  return nest(el("blockquote"), lines.map((line) => line.replace(QUOTE, "")), depth);
}

function table([head, , ...body]) {
  const row = (tag, cells) => el("tr", ...cells.map((cell) => el(tag, inline(cell.trim()))));
  const titles = splitCells(head);
  const node = el("table", row("th", titles));
  for (const line of body) node.append(row("td", splitCells(line, titles.length)));
  return el("div.table", node);
}

function paragraph(lines) {
  return el("p", inline(lines.map((line) => dedent(line, indentOf(lines[0]))).join("\n")));
}

function nest(parent, lines, depth) {
  const blocks = depth < MAX_DEPTH ? splitBlocks(lines) : [{ build: paragraph, lines }];
  for (const block of blocks) parent.append(block.build(block.lines, depth + 1));
  return parent;
}

const nextColumn = (column, space) => column + (space === "\t" ? TAB_WIDTH - (column % TAB_WIDTH) : 1);
const indentOf = (line) => [.../^[ \t]*/.exec(line)[0]].reduce(nextColumn, 0);

/** Removes up to that many columns of indentation. */
function dedent(line, columns) {
  let cut = 0;
  for (let column = 0; column < columns && /[ \t]/.test(line.charAt(cut)); ) {
    column = nextColumn(column, line[cut++]);
  }
  return line.slice(cut);
}
