// Creates and updates elements. Strings only ever become text nodes, never markup.

/** The direction in which each arrow key moves a slider. */
export const ARROW_STEPS = { ArrowLeft: -1, ArrowDown: -1, ArrowRight: 1, ArrowUp: 1 };

export const byId = (id) => document.getElementById(id);

/** Creates an element. `spec` is a tag with its classes, as in "span.chip.own". */
export function el(spec, ...children) {
  const [tag, ...classes] = spec.split(".");
  const node = document.createElement(tag);
  if (classes.length) node.className = classes.join(" ");
  node.append(...children);
  return node;
}

export function withAttributes(node, attributes) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

export function button(label, onClick) {
  const node = withAttributes(el("button.quiet", label), { type: "button" });
  node.addEventListener("click", onClick);
  return node;
}

/**
 * Sets the text of an element that holds only text. The start that is unchanged is left alone, so a
 * selection in it stays. An empty text leaves no child, so the element matches `:empty`.
 */
export function setText(node, text) {
  if (text && node.firstChild) patchText(node.firstChild, text);
  else node.textContent = text;
}

function patchText(node, text) {
  const old = node.data;
  if (old === text) return;
  let same = 0;
  while (same < old.length && old[same] === text[same]) same++;
  node.replaceData(same, old.length - same, text.slice(same));
}

/** Makes `shown` look like `wanted`, and keeps each node that it can, with its selection and scroll. */
export function patch(shown, wanted) {
  if (shown.nodeName !== wanted.nodeName) return shown.replaceWith(wanted);
  if (shown instanceof Text) return patchText(shown, wanted.data);
  if (shown instanceof HTMLButtonElement) return; // it sets its own label
  for (const name of shown.getAttributeNames()) {
    if (!wanted.hasAttribute(name)) shown.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (shown.getAttribute(name) !== value) shown.setAttribute(name, value);
  }
  const [have, want] = [[...shown.childNodes], [...wanted.childNodes]];
  for (const extra of have.slice(want.length)) extra.remove();
  want.forEach((child, index) => (have[index] ? patch(have[index], child) : shown.append(child)));
}

/**
 * Returns a function that shows a list of items in `parent`. It keeps each item's element by key,
 * with its hover, focus and open state. `make(item)` gives `{node, update?(item, ...context)}`.
 */
export function keyedList(parent, keyOf, make) {
  const views = new Map();
  return (items, ...context) => {
    const wanted = new Map(items.map((item) => [keyOf(item), item]));
    for (const [key, view] of views) {
      if (wanted.has(key)) continue;
      view.node.remove();
      views.delete(key);
    }
    let next = parent.firstChild;
    for (const [key, item] of wanted) {
      if (!views.has(key)) views.set(key, make(item));
      const view = views.get(key);
      if (view.node === next) next = next.nextSibling;
      else parent.insertBefore(view.node, next);
      view.update?.(item, ...context);
    }
  };
}

/** Returns a function that schedules `draw` for the next frame, once however often it is called. */
export function oncePerFrame(draw) {
  let asked = false;
  return () => {
    if (asked) return;
    asked = true;
    requestAnimationFrame(() => {
      asked = false;
      draw();
    });
  };
}

export function copyButton(textOf) {
  const node = button("Copy", async () => {
    node.textContent = (await copy(textOf())) ? "Copied" : "Not copied";
    node.focus();
    setTimeout(() => (node.textContent = "Copy"), 1500);
  });
  return node;
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    // A page that came over plain HTTP from another machine has no clipboard object.
    const field = document.body.appendChild(el("textarea.unseen", text));
    field.select();
    const copied = document.execCommand("copy");
    field.remove();
    return copied;
  }
}
