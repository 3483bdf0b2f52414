// Building elements. A string only ever becomes a text node, so no name from a model can turn into markup.

export const byId = (id) => document.getElementById(id);

export const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value === true) element.setAttribute(name, "");
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  for (const child of present(children)) element.append(child);
  return element;
}

/** Flattens lists, and drops what a failed `condition && element` leaves. */
const present = (children) => children.flat(Infinity).filter(Boolean);

export function replace(parent, ...children) {
  parent.replaceChildren();
  fill(parent, {}, children);
}

/** Like `replace`, but keeps what has not changed, with its focus and selection. Listeners are not updated. */
export function update(parent, ...children) {
  const wanted = [...html("div", {}, children).childNodes];
  wanted.forEach((node, index) => {
    const old = parent.childNodes[index];
    if (!old) parent.append(node);
    else if (old.isEqualNode(node)) return;
    else if (old instanceof Element && old.cloneNode().isEqualNode(node.cloneNode()))
      update(old, [...node.childNodes]);
    else old.replaceWith(node);
  });
  while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
}

/** Shows the text in the element, or hides the element if there is none. */
export function say(element, text) {
  update(element, text);
  element.hidden = !text;
}

/** Makes a change. If that hides, disables or removes what has the focus in `area`, `heir` gets the focus. */
export function keepingFocus(area, heir, change) {
  const focused = document.activeElement;
  const wasInside = area.contains(focused);
  change();
  if (!wasInside || (focused.checkVisibility() && !focused.matches(":disabled"))) return;
  const target = typeof heir === "function" ? heir() : heir;
  if (target && target.tabIndex < 0) target.tabIndex = -1; // Without the attribute, it takes no focus.
  target?.focus({ preventScroll: true });
}
