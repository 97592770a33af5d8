// Builds and updates elements. Invariant: names and messages only ever become text nodes.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";

export function createElement(tag, attributes, ...children) {
  return fillElement(document.createElement(tag), attributes, children);
}

export function createSvgElement(tag, attributes, ...children) {
  return fillElement(document.createElementNS(SVG_NAMESPACE, tag), attributes, children);
}

function fillElement(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children.flat().filter((child) => child != null));
  return element;
}

// Each row has a `key` that identifies it across updates, its `cells`, and optionally a `severity`.
export function createTable(headers, rows) {
  const headerRow = createElement("tr", {}, headers.map((header) => createElement("th", { scope: "col" }, header)));
  const bodyRows = rows.map(({ key, cells, severity = "" }) =>
    createElement("tr", { "data-key": key, class: severity }, cells.map((cell) => createElement("td", {}, cell))),
  );
  return createElement("table", {}, createElement("thead", {}, headerRow), createElement("tbody", {}, bodyRows));
}

// Gives the element `id` these children, and hides it if there are none.
export function updateElement(id, ...children) {
  const element = document.getElementById(id);
  patchChildren(element, createElement("div", {}, ...children));
  element.hidden = !element.hasChildNodes();
  return element;
}

// Changes only the nodes that differ, so that the selection, the focus and opened runs survive a refresh.
function patchChildren(parent, template) {
  const unusedNodes = Map.groupBy(parent.childNodes, getNodeKey);
  const pairs = [...template.childNodes].map((next) => [unusedNodes.get(getNodeKey(next))?.shift(), next]);
  for (const node of [...unusedNodes.values()].flat()) node.remove();

  let cursor = parent.firstChild;
  for (const [current, next] of pairs) {
    if (current) patchNode(current, next);
    if (current && current === cursor) cursor = cursor.nextSibling;
    else parent.insertBefore(current ?? next, cursor);
  }
}

function getNodeKey(node) {
  return `${node.nodeName} ${node.dataset?.key ?? ""}`;
}

function patchNode(current, next) {
  if (current instanceof Text) {
    if (current.data !== next.data) current.data = next.data;
    return;
  }
  for (const { name, value } of next.attributes) {
    if (current.getAttribute(name) !== value) current.setAttribute(name, value);
  }
  // The user owns `open`.
  for (const name of current.getAttributeNames()) {
    if (name !== "open" && !next.hasAttribute(name)) current.removeAttribute(name);
  }
  patchChildren(current, next);
}
