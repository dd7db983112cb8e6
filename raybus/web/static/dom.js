// DOM construction and patching. Strings always become text nodes, so app data is never parsed as markup.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const SVG_TAGS = new Set(["svg", "g", "path", "rect", "circle", "text", "defs", "marker", "title"]);
const CONTROL_CHARACTERS = /[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;
const LIST_HOLD_MS = 5000;

const isProperty = (name) => name.startsWith("on") || name === "value" || name === "checked";
const getNodeKey = (node) => `${node.nodeName} ${node.dataset?.key ?? "." + (node.classList?.[0] ?? "")}`;
const escapeCharacter = (character) => "\\u" + character.charCodeAt(0).toString(16).padStart(4, "0");

/** Flatten `children` into DOM nodes, skipping null, undefined and false. */
function toNodes(children) {
  return children
    .flat(Infinity)
    .filter((child) => child != null && child !== false)
    .map((child) => (child instanceof Node ? child : new Text(String(child).replace(CONTROL_CHARACTERS, escapeCharacter))));
}

/** Create an element, in hyperscript notation: `h("a.button.small", {href}, "text")`. The attributes are optional. */
export function h(selector, ...children) {
  const [tag, ...classNames] = selector.split(".");
  const element = SVG_TAGS.has(tag) ? document.createElementNS(SVG_NAMESPACE, tag) : document.createElement(tag);
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value == null || value === false) continue;
    if (name === "class") classNames.push(value);
    else if (name === "style") Object.entries(value).forEach((declaration) => element.style.setProperty(...declaration));
    else if (!isProperty(name)) element.setAttribute(name, value === true ? "" : value);
  }
  if (classNames.length) element.setAttribute("class", classNames.join(" "));
  for (const node of toNodes(children)) element.append(node);
  element.boundProperties = Object.fromEntries(Object.entries(attributes).filter(([name]) => isProperty(name)));
  return Object.assign(element, element.boundProperties);
}

let heldList;

/** Track the pointer. For a few seconds after it moves over a `data-list` element, the rows of that list keep their positions. */
export function holdListUnderPointer(event) {
  heldList = { element: event.target.closest?.("[data-list]"), expiresAt: performance.now() + LIST_HOLD_MS };
}

/**
 * Set the children of `parent` in place, which preserves focus, selection and scroll positions.
 * A new node updates the old one that has its tag and its `data-key` or, without a key, its first class.
 */
export function patchChildren(parent, ...children) {
  const oldNodesByKey = Map.groupBy([...parent.childNodes].reverse(), getNodeKey);
  const nodes = toNodes(children).map((newNode) => {
    const oldNode = oldNodesByKey.get(getNodeKey(newNode))?.pop();
    if (oldNode) patchNode(oldNode, newNode);
    return oldNode ?? newNode;
  });
  const removedNodes = [...oldNodesByKey.values()].flat();
  if (heldList?.element?.contains(parent) && parent.dataset.rows !== undefined && performance.now() < heldList.expiresAt) {
    return removedNodes.forEach((node) => node.setAttribute("inert", ""));
  }
  removedNodes.forEach((node) => node.remove());
  let nextNode = parent.firstChild;
  for (const node of nodes) {
    if (node === nextNode) nextNode = node.nextSibling;
    else parent.insertBefore(node, nextNode);
  }
}

function patchNode(oldNode, newNode) {
  if (newNode instanceof Text) {
    if (!newNode.data.startsWith(oldNode.data)) oldNode.data = newNode.data;
    else if (newNode.length > oldNode.length) oldNode.appendData(newNode.data.slice(oldNode.length));
    return;
  }
  for (const name of new Set([...oldNode.getAttributeNames(), ...newNode.getAttributeNames()])) {
    const value = newNode.getAttribute(name);
    if (name === "open" || value === oldNode.getAttribute(name)) continue;
    if (name === "style") oldNode.style.cssText = newNode.style.cssText;
    else if (value === null) oldNode.removeAttribute(name);
    else oldNode.setAttribute(name, value);
  }
  patchChildren(oldNode, [...newNode.childNodes]);
  for (const name of Object.keys({ ...oldNode.boundProperties, ...newNode.boundProperties })) {
    const value = newNode.boundProperties[name] ?? null;
    if (oldNode[name] !== value) oldNode[name] = value;
  }
  oldNode.boundProperties = newNode.boundProperties;
}
