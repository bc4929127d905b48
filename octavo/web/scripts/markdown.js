// The Markdown that models write, as DOM nodes. HTML in it is text, and an image is a link.

import { copyButton, el, withAttributes } from "./dom.js";

const DEEPEST = 8;
const FENCE = /^( {0,8})(`{3,}|~{3,})([^`]{0,100})$/;
const HEADING = /^ {0,3}(#{1,6}) (.*)/;
const RULE = /^ {0,3}([-*_])(?: ?\1){2,99} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( {0,8})(?:[-*+]|(\d{1,9})[.)]) {1,4}/;
// Every repeat has a bound, so that an opening mark with no end costs a bounded search.
const INLINE = new RegExp(
  [
    /\\(?<escaped>[!-/:-@[-`{-~])/,
    /(?<ticks>`{1,3})(?<code>[^`].{0,999}?)\k<ticks>/,
    /!?\[(?<label>[^[\]]{0,300})\]\((?<target>(?:[^\s()]|\([^\s()]{0,99}\)){1,2000})(?: "[^"]{0,300}")?\)/,
    /(?<bare>https?:\/\/[^\s<>"`]{0,2000}[^\s<>"`.,;:!?'*)\]])/,
    /\*\*(?<strong>\S.{0,999}?)(?<!\s)\*\*(?!\*)/,
    /~~(?<del>\S.{0,999}?)(?<!\s)~~/,
    /(?<![\w*])\*(?<em>[^\s*][^*]{0,999})(?<!\s)\*/,
    /(?<!\w)(?<bars>__?)(?<barred>[^\s_][^_]{0,999})(?<!\s)\k<bars>(?!\w)/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "gs",
);

/** Shows a growing text, and builds again only the blocks that changed. */
export class Markdown {
  node = el("div.markdown");
  #sources = [];

  show(text) {
    const blocks = split(text.replaceAll("\r", "").split("\n"));
    const sources = blocks.map(({ lines }) => lines.join("\n"));
    let same = 0;
    while (same < sources.length && sources[same] === this.#sources[same]) same++;
    while (this.node.children.length > same) this.node.lastChild.remove();
    for (const { build, lines } of blocks.slice(same)) this.node.append(build(lines, 0));
    this.#sources = sources;
  }
}

function split(lines) {
  const blocks = [];
  for (let start = 0; start < lines.length; ) {
    if (!lines[start].trim()) {
      start++;
      continue;
    }
    const [build, goesOn] = kindAt(lines, start);
    let end = start + 1;
    while (end < lines.length && goesOn(lines[end], end)) end++;
    blocks.push({ build, lines: lines.slice(start, end) });
    start = end;
  }
  return blocks;
}

/** How to build the block that starts there, and whether a later line belongs to it. */
function kindAt(lines, start) {
  const first = lines[start];
  if (FENCE.test(first)) return [code, (_, i) => i - 1 === start || !closes(first, lines[i - 1])];
  if (HEADING.test(first)) return [heading, () => false];
  if (RULE.test(first)) return [() => el("hr"), () => false];
  if (QUOTE.test(first)) return [quote, (line) => QUOTE.test(line)];
  if (ITEM.test(first)) {
    const numbered = (line) => ITEM.exec(line)[2] !== undefined;
    const sibling = (line) => ITEM.test(line) && numbered(line) === numbered(first);
    return [list, (line) => !line.trim() || /^(  |\t)/.test(line) || sibling(line)];
  }
  if (startsTable(lines, start)) return [table, (line) => line.includes("|")];
  const interrupts = (line) => [FENCE, HEADING, RULE, QUOTE, ITEM].some((it) => it.test(line));
  return [paragraph, (line, i) => line.trim() && !interrupts(line) && !startsTable(lines, i)];
}

function closes(opening, line) {
  const fence = FENCE.exec(line);
  return fence?.[2].startsWith(FENCE.exec(opening)[2]) && !fence[3].trim();
}

function startsTable(lines, start) {
  const [head, rule = ""] = lines.slice(start, start + 2);
  return head.includes("|") && rule.includes("|") && rule.includes("-") && !/[^-:| ]/.test(rule);
}

function code([first, ...lines]) {
  const [, indent, , language] = FENCE.exec(first);
  if (lines.length && closes(first, lines.at(-1))) lines.pop();
  const text = lines.map((line) => dedent(line, indent.length)).join("\n");
  const caption = el("figcaption", el("span", language.trim()), copyButton(() => text));
  return el("figure.code", caption, withAttributes(el("pre", el("code", text)), { tabindex: 0 }));
}

function heading([line]) {
  const [, marks, text] = HEADING.exec(line);
  return inline(el(`h${Math.min(marks.length + 2, 6)}`), text);
}

function quote(lines, depth) {
  return nest(el("blockquote"), lines.map((line) => line.replace(QUOTE, "")), depth);
}

function list(lines, depth) {
  const [, indent, start] = ITEM.exec(lines[0]);
  const items = [];
  for (const line of lines) {
    const mark = ITEM.exec(line);
    if (mark && mark[1].length < indent.length + 2) {
      items.push({ width: mark[0].length, lines: [line.slice(mark[0].length)] });
    } else items.at(-1).lines.push(dedent(line, items.at(-1).width));
  }
  const node = start ? withAttributes(el("ol"), { start }) : el("ul");
  for (const item of items) node.append(nest(el("li"), item.lines, depth));
  return node;
}

function table([head, , ...body]) {
  const row = (tag, line) => {
    const cells = line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/, 100);
    return el("tr", ...cells.map((cell) => inline(el(tag), cell.trim())));
  };
  const node = el("table", row("th", head));
  for (const line of body) node.append(row("td", line));
  return el("div.table", node);
}

function paragraph(lines) {
  return inline(el("p"), lines.join("\n"));
}

function nest(parent, lines, depth) {
  const blocks = depth < DEEPEST ? split(lines) : [{ build: paragraph, lines }];
  for (const block of blocks) parent.append(block.build(block.lines, depth + 1));
  return parent;
}

function dedent(line, most) {
  return line.slice(/^ */.exec(line.slice(0, most))[0].length);
}

function inline(parent, text, depth = 0) {
  let done = 0;
  for (const match of depth < DEEPEST ? text.matchAll(INLINE) : []) {
    parent.append(text.slice(done, match.index), span(match, depth + 1));
    done = match.index + match[0].length;
  }
  parent.append(text.slice(done));
  return parent;
}

function span({ 0: source, groups }, depth) {
  const { escaped, label, target, bare, bars, barred } = groups;
  if (escaped) return escaped;
  if (groups.code) return el("code", groups.code);
  if (bare) return link(bare, bare);
  if (target) return /^(https?:\/\/|mailto:)/i.test(target) ? link(target, label || target) : source;
  if (barred) return inline(el(bars === "_" ? "em" : "strong"), barred, depth);
  const tag = ["strong", "del", "em"].find((name) => groups[name]);
  return inline(el(tag), groups[tag], depth);
}

function link(href, label) {
  const attributes = { href, title: href, target: "_blank", rel: "noopener noreferrer" };
  return withAttributes(el("a", label), attributes);
}
