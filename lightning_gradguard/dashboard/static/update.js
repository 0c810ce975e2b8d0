// Brings a part of the page up to date by changing only what differs, so that selected text and the focus survive.

import { nodes } from "./dom.js";

/** Makes the children of `parent` like these. An old one is reused if it has the same tag and `data-key`. */
export function update(parent, ...children) {
  const fresh = nodes(children);
  const spare = [...parent.childNodes];
  const take = (fits) => {
    const at = spare.findIndex(fits);
    return at < 0 ? null : spare.splice(at, 1)[0];
  };
  const unchanged = fresh.map((node) => take((old) => old.isEqualNode(node)));
  const wanted = fresh.map((node, at) => {
    const old = unchanged[at] ?? take((old) => isAlike(old, node));
    return old ? revise(old, node) : node;
  });
  for (const old of spare) old.remove();
  arrange(parent, wanted);
}

const isAlike = (old, fresh) => old.nodeName === fresh.nodeName && old.dataset?.key === fresh.dataset?.key;

function revise(old, fresh) {
  if (old instanceof Text) return reviseText(old, fresh.data);
  for (const { name } of [...old.attributes]) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  old.onclick = fresh.onclick;
  update(old, [...fresh.childNodes]);
  return old;
}

function reviseText(old, text) {
  if (old.data === text) return old;
  const room = Math.min(old.length, text.length);
  let [head, tail] = [0, 0];
  while (head < room && old.data[head] === text[head]) head++;
  while (head + tail < room && old.data.at(-1 - tail) === text.at(-1 - tail)) tail++;
  old.replaceData(head, old.length - head - tail, text.slice(head, text.length - tail));
  return old;
}

/** A node that moves loses its selection, so the others move around that one. */
function arrange(parent, wanted) {
  const { anchorNode } = getSelection();
  let next = parent.firstChild;
  for (const node of wanted) {
    if (node === next || node.contains(anchorNode)) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}
