// Markdown as elements. Text only ever becomes text nodes, and no element gets an address, so nothing can run or load.

const MOST_DEPTH = 12;
const FENCE = /^( {0,3})(`{3,}(?=[^`]*$)|~{3,})(.*)$/;
const HEADING = /^ {0,3}(#{1,6}) +(.*)$/;
const RULE = /^ {0,3}([-*_])(?: {0,2}\1){2,200} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( {0,3})([-*+]|\d{1,9}[.)]) {1,4}/;
const DIVIDER = /^[ |:-]{3,2000}$/;
// Every span has a bounded length, so that the time stays linear in the text.
const SPAN = new RegExp(
  [
    /\\(?<escaped>[`*_~|[\]#\\<>!])/,
    /(?<!`)(?<ticks>`{1,8})(?!`)(?<code>.{1,500}?)(?<!`)\k<ticks>(?!`)/,
    /(?<![\w*])(?<marks>\*{1,3}|_{1,3})(?![\s*_])(?<stressed>.{1,500}?)(?<![\s\\])\k<marks>(?![\w*])/,
    /\*\*(?![\s*])(?<bold>.{1,500}?)(?<!\s)\*\*/,
    /~~(?!\s)(?<struck>.{1,500}?)~~/,
    /!?\[(?<label>[^[\]\n]{0,300})\]\((?<address>[^\s)]{1,1000})(?: "[^"\n]{0,200}")?\)/,
  ].map((part) => part.source).join("|"),
  "g",
);

/** An element with those properties. Strings among its children become text. */
export function element(tag, properties = {}, children = []) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children) if (child) made.append(child);
  return made;
}

export function markdown(text) {
  return blocks(text.split(/\r?\n/), 0);
}

function blocks(lines, depth) {
  if (depth > MOST_DEPTH) return [element("p", {}, [lines.join("\n")])];
  const made = [];
  for (let at = 0; at < lines.length; ) {
    if (!lines[at].trim()) {
      at++;
      continue;
    }
    const [block, end] = (readerAt(lines, at) ?? paragraph)(lines, at, depth);
    made.push(block);
    at = end;
  }
  return made;
}

/** Each reader returns its element, and the line after it. */
function readerAt(lines, at) {
  const line = lines[at], next = lines[at + 1] ?? "";
  if (FENCE.test(line)) return code;
  if (HEADING.test(line)) return heading;
  if (RULE.test(line)) return () => [element("hr"), at + 1];
  if (QUOTE.test(line)) return quote;
  if (ITEM.test(line)) return list;
  if (line.includes("|") && DIVIDER.test(next) && next.includes("|") && next.includes("-")) return table;
}

function endOf(lines, start, goesOn) {
  while (start < lines.length && goesOn(lines[start], start)) start++;
  return start;
}

function indentOf(line) {
  return line.length - line.trimStart().length;
}

function unindented(line, most) {
  return line.slice(Math.min(indentOf(line), most));
}

function paragraph(lines, at) {
  const end = endOf(lines, at + 1, (line, index) => line.trim() && !readerAt(lines, index));
  return [element("p", {}, spans(lines.slice(at, end).join("\n"))), end];
}

function heading(lines, at) {
  const [, marks, text] = lines[at].match(HEADING);
  return [element(`h${marks.length}`, {}, spans(text)), at + 1];
}

function code(lines, at) {
  const [, indent, fence, language] = lines[at].match(FENCE);
  const closes = (line) => indentOf(line) < 4 && line.includes(fence) && !line.trim().replaceAll(fence[0], "");
  const end = endOf(lines, at + 1, (line) => !closes(line));
  const text = lines.slice(at + 1, end).map((line) => unindented(line, indent.length)).join("\n");
  const caption = element("figcaption", {}, [element("span", {}, [language.trim()]), copyButton(text, "Copy code")]);
  return [element("figure", {}, [caption, element("pre", {}, [element("code", {}, [text])])]), end + 1];
}

function quote(lines, at, depth) {
  const end = endOf(lines, at, (line) => QUOTE.test(line));
  return [element("blockquote", {}, blocks(lines.slice(at, end).map((line) => line.replace(QUOTE, "")), depth + 1)), end];
}

function list(lines, at, depth) {
  const numberOf = (line) => parseInt(line.match(ITEM)[2]);
  const start = numberOf(lines[at]), items = [];
  while (ITEM.test(lines[at] ?? "") && isNaN(numberOf(lines[at])) === isNaN(start)) {
    const [marker, indent] = lines[at].match(ITEM);
    const end = endOf(lines, at + 1, (line) => !line.trim() || indentOf(line) > indent.length + 1);
    const rest = lines.slice(at + 1, end).map((line) => unindented(line, marker.length));
    items.push(element("li", {}, blocks([lines[at].slice(marker.length), ...rest], depth + 1)));
    at = end;
  }
  return [isNaN(start) ? element("ul", {}, items) : element("ol", { start }, items), at];
}

function table(lines, at) {
  const end = endOf(lines, at + 2, (line) => line.includes("|"));
  const row = (line, tag) => {
    const cells = line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
    return element("tr", {}, cells.map((cell) => element(tag, {}, spans(cell.trim()))));
  };
  return [element("table", {}, [row(lines[at], "th"), ...lines.slice(at + 2, end).map((line) => row(line, "td"))]), end];
}

function spans(text, depth = 0) {
  if (depth > 4) return [text];
  const made = [], within = (tag, inner) => element(tag, {}, spans(inner, depth + 1));
  let done = 0;
  for (const { 0: whole, index, groups: found } of text.matchAll(SPAN)) {
    made.push(text.slice(done, index));
    done = index + whole.length;
    if (found.escaped) made.push(found.escaped);
    else if (found.code) made.push(element("code", {}, [found.code]));
    else if (found.bold) made.push(within("strong", found.bold));
    else if (found.struck) made.push(within("del", found.struck));
    else if (found.marks?.length === 3) made.push(element("strong", {}, [within("em", found.stressed)]));
    else if (found.marks) made.push(within(found.marks.length === 2 ? "strong" : "em", found.stressed));
    else made.push(within("span", found.label), element("span", { className: "address" }, [` (${found.address})`]));
  }
  return [...made, text.slice(done)];
}

/** Browsers have a clipboard only on localhost and over HTTPS. */
export function copyButton(text, label) {
  const onclick = () => navigator.clipboard.writeText(text);
  return element("button", { className: "quiet", hidden: !navigator.clipboard, onclick }, [label]);
}
