// Builds elements. Strings always become text nodes, so nothing from a user's code is ever parsed as markup.

export const element = (tag, attributes, ...children) => build(document.createElement(tag), attributes, children);

export const shape = (tag, attributes, ...children) =>
  build(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function build(node, attributes = {}, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value;
    else node.setAttribute(name, value);
  }
  node.append(...nodes(children));
  return node;
}

/** Lists are flattened; false, null and empty strings are left out. */
export const nodes = (children) =>
  children
    .flat(Infinity)
    .filter(Boolean)
    .map((child) => (child instanceof Node ? child : new Text(child)));

/** Sets the `names` in a sentence as code. */
export function prose(text) {
  return text.split(/`([^`\n]+)`/).map((part, index) => (index % 2 ? element("code", {}, part) : part));
}

export const number = (value) => value.toLocaleString("en-US");
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
export const stepsText = (from, to) => (to > from ? `steps ${number(from)}–${number(to)}` : `step ${number(from)}`);
