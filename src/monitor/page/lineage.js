// Draws how source tables feed targets. Each target is one column to the right of the last table that it reads.
// Invariant: each target has a row of its own, along which its edges arrive, so that no edge passes behind a node.

import { createElement, createSvgElement, updateElement } from "./dom.js";

// In pixels. Labels are monospaced, so their widths follow from their lengths.
const CHARACTER_WIDTH = 7.3;
const NODE_PADDING = 8;
const NODE_HEIGHT = 24;
const ROW_HEIGHT = 34;
const COLUMN_GAP = 64;
const BORDER_WIDTH = 1;

export function drawLineage({ lineage }) {
  if (!lineage.length) return updateElement("lineage");
  const { nodes, edges } = buildGraph(lineage);
  const size = assignPositions(nodes);
  const attributes = { ...size, role: "img", "aria-label": "How source tables feed the warehouse's tables" };
  const diagram = createSvgElement("svg", attributes, edges.map(createEdge), nodes.map(createNode));
  const legend = createElement("span", { class: "muted" }, "source tables on the left; dashed lines are lookups");
  const title = createElement("h2", {}, "Data flow ", legend);
  updateElement("lineage", title, createElement("div", { class: "scrollable", tabindex: 0 }, diagram));
}

// `lineage` lists each target after those that it reads. A source shares the row of its first reader if that is free.
function buildGraph(lineage) {
  const sourceNodes = new Map();
  const targetNodes = new Map();
  const edges = [];
  let row = 0;
  for (const { target, sources, references, dimensions } of lineage) {
    const newSources = [...new Set(sources)].filter((label) => !sourceNodes.has(label));
    for (const [index, label] of newSources.entries()) {
      sourceNodes.set(label, { label, kind: "source", column: 0, row: row + index });
    }
    const node = { label: target, kind: "target", row };
    const incomingEdges = [
      ...sources.map((label) => ({ from: sourceNodes.get(label), to: node, kind: "input" })),
      ...references.map((label) => ({ from: targetNodes.get(label), to: node, kind: "input" })),
      ...dimensions.map((label) => ({ from: targetNodes.get(label), to: node, kind: "lookup" })),
    ].filter((edge) => edge.from);
    node.column = 1 + Math.max(0, ...incomingEdges.map((edge) => edge.from.column));
    targetNodes.set(target, node);
    edges.push(...incomingEdges);
    row += Math.max(1, newSources.length);
  }
  return { nodes: [...sourceNodes.values(), ...targetNodes.values()], edges };
}

// Sets each node's `x`, `y` and `width`, and returns the size of the diagram.
function assignPositions(nodes) {
  let x = BORDER_WIDTH;
  for (const column of Object.values(Object.groupBy(nodes, (node) => node.column))) {
    const width = Math.max(...column.map((node) => node.label.length)) * CHARACTER_WIDTH + 2 * NODE_PADDING;
    for (const node of column) Object.assign(node, { x, y: BORDER_WIDTH + node.row * ROW_HEIGHT, width });
    x += width + COLUMN_GAP;
  }
  const bottom = Math.max(...nodes.map((node) => node.y)) + NODE_HEIGHT;
  return { width: x - COLUMN_GAP + BORDER_WIDTH, height: bottom + BORDER_WIDTH };
}

function createNode({ label, kind, x, y, width }) {
  const box = createSvgElement("rect", { x, y, width, height: NODE_HEIGHT, rx: 4 });
  const text = createSvgElement("text", { x: x + NODE_PADDING, y: y + NODE_HEIGHT / 2 }, label);
  return createSvgElement("g", { class: kind }, box, text);
}

function createEdge({ from, to, kind }) {
  const startX = from.x + from.width;
  const startY = from.y + NODE_HEIGHT / 2;
  const endY = to.y + NODE_HEIGHT / 2;
  const bendX = startX + COLUMN_GAP / 2;
  const path = `M${startX},${startY} C${bendX},${startY} ${bendX},${endY} ${startX + COLUMN_GAP},${endY} H${to.x}`;
  const title = createSvgElement("title", {}, `${from.label} → ${to.label}`);
  return createSvgElement("path", { class: kind, d: path }, title);
}
